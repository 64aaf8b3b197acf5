module attributes {fusion.data = {FILTERS = dense<[[[[1.000000e+00, 0.540302277, -0.416146815], [-0.989992499, -0.653643608, 0.28366217], [0.960170269, 0.753902256, -0.145500034]], [[-0.911130249, -0.839071512, 0.00442569796], [0.84385395, 0.907446801, 0.136737227], [-0.7596879, -0.957659482, -0.275163352]]], [[[0.660316706, 0.988704621, 0.408082068], [-0.547729254, -0.999960839, -0.53283304], [0.424179018, 0.991202831, 0.64691937]], [[-0.292138815, -0.962605893, -0.748057544], [0.154251456, 0.91474235, 0.83422333], [-0.0132767474, -0.848570287, -0.903692185]]]]> : tensor<2x2x3x3xf32>, HALVES = dense<[0, 16128, 16256, 16320]> : tensor<4xui16>}} {
  func.func @main(%arg0: tensor<?x2x5x5xf32, ["batch"]> {fusion.input = "images"}, %arg1: tensor<4xbf16> {fusion.input = "levels"}, %arg2: tensor<4xbf16> {fusion.weight = "HALVES"}, %arg3: tensor<1x3x3x2x2xf32> {fusion.weight = "prepared0"}) -> (tensor<?x2x5x5xf32, ["batch"]> {fusion.output = "out0"}, tensor<4xbf16> {fusion.output = "out1"}, tensor<4xui8> {fusion.output = "out2"}) {
    %0 = call @map0(%arg0) {boundary = "a matmul reads each element of its result many times", lines = ["/opt/models/programs.py:35"]} : (tensor<?x2x5x5xf32, ["batch"]>) -> tensor<?x7x7x2xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = call @row_reduction1(%0, %arg3) {boundary = "the matmul's result is read transposed", lines = ["/opt/models/programs.py:35"]} : (tensor<?x7x7x2xf32, ["batch"]>, tensor<1x3x3x2x2xf32>) -> tensor<1x?x2xf32, ["25*batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %2 = call @map2(%1) {boundary = "its result is an output", lines = ["/opt/models/programs.py:35", "/opt/models/programs.py:37"]} : (tensor<1x?x2xf32, ["25*batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    %3:2 = call @map3(%arg1, %arg2) {boundary = "its result is an output", lines = ["/opt/models/programs.py:38"]} : (tensor<4xbf16>, tensor<4xbf16>) -> (tensor<4xui8>, tensor<4xbf16>) loc("np.astype"("/opt/models/programs.py":38:0))
    return %2, %3#1, %3#0 : tensor<?x2x5x5xf32, ["batch"]>, tensor<4xbf16>, tensor<4xui8>
  }
  func.func @prepare(%arg0: tensor<2x2x3x3xf32> {fusion.weight = "FILTERS"}) -> (tensor<1x3x3x2x2xf32> {fusion.output = "prepared0"}) {
    %0 = call @map4(%arg0) {boundary = "its result is an output", lines = ["/opt/models/programs.py:35"]} : (tensor<2x2x3x3xf32>) -> tensor<1x3x3x2x2xf32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    return %0 : tensor<1x3x3x2x2xf32>
  }
  func.func private @map0(%arg0: tensor<?x2x5x5xf32, ["batch"]>) -> tensor<?x7x7x2xf32, ["batch"]> attributes {domain = [#fusion.expr<"batch">, 7, 7, 2], layout0 = [0, 1, 2, 3], reduced = [], schedule = "map"} {
    %0 = "fusion.permute"(%arg0) {axes = [0, 2, 3, 1]} : (tensor<?x2x5x5xf32, ["batch"]>) -> tensor<?x5x5x2xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %2 = "fusion.pad"(%0, %1) {high = [0, 1, 1, 0], interior = [0, 0, 0, 0], low = [0, 1, 1, 0]} : (tensor<?x5x5x2xf32, ["batch"]>, tensor<f32>) -> tensor<?x7x7x2xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    return %2 : tensor<?x7x7x2xf32, ["batch"]>
  }
  func.func private @row_reduction1(%arg0: tensor<?x7x7x2xf32, ["batch"]>, %arg1: tensor<1x3x3x2x2xf32>) -> tensor<1x?x2xf32, ["25*batch"]> attributes {domain = [1, #fusion.expr<"25*batch">, 2, 18], layout0 = [1, 2], reduced = [3], schedule = "row_reduction"} {
    %0 = "fusion.window"(%arg0) {axis = 1 : i64, dilation = 1 : i64, size = 3 : i64, step = 1 : i64} : (tensor<?x7x7x2xf32, ["batch"]>) -> tensor<?x5x7x2x3xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = "fusion.window"(%0) {axis = 2 : i64, dilation = 1 : i64, size = 3 : i64, step = 1 : i64} : (tensor<?x5x7x2x3xf32, ["batch"]>) -> tensor<?x5x5x2x3x3xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %2 = "fusion.reshape"(%1) {shape = [#fusion.expr<"batch">, 5, 5, 1, 2, 3, 3]} : (tensor<?x5x5x2x3x3xf32, ["batch"]>) -> tensor<?x5x5x1x2x3x3xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %3 = "fusion.permute"(%2) {axes = [3, 0, 1, 2, 5, 6, 4]} : (tensor<?x5x5x1x2x3x3xf32, ["batch"]>) -> tensor<1x?x5x5x3x3x2xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %4 = "fusion.reshape"(%3) {shape = [1, #fusion.expr<"25*batch">, 18]} : (tensor<1x?x5x5x3x3x2xf32, ["batch"]>) -> tensor<1x?x18xf32, ["25*batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %5 = "fusion.reshape"(%arg1) {shape = [1, 18, 2]} : (tensor<1x3x3x2x2xf32>) -> tensor<1x18x2xf32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %6 = "fusion.matmul"(%4, %5) : (tensor<1x?x18xf32, ["25*batch"]>, tensor<1x18x2xf32>) -> tensor<1x?x2xf32, ["25*batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    return %6 : tensor<1x?x2xf32, ["25*batch"]>
  }
  func.func private @map2(%arg0: tensor<1x?x2xf32, ["25*batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> attributes {domain = [#fusion.expr<"batch">, 2, 5, 5], layout0 = [0, 1, 2, 3], reduced = [], schedule = "map"} {
    %0 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = "fusion.reshape"(%arg0) {shape = [#fusion.expr<"batch">, 5, 5, 2]} : (tensor<1x?x2xf32, ["25*batch"]>) -> tensor<?x5x5x2xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %2 = "fusion.reshape"(%0) {shape = [1, 1, 1, 1]} : (tensor<f32>) -> tensor<1x1x1x1xf32> loc("np.maximum"("/opt/models/programs.py":35:0))
    %3 = "fusion.broadcast"(%2) {shape = [#fusion.expr<"batch">, 5, 5, 2]} : (tensor<1x1x1x1xf32>) -> tensor<?x5x5x2xf32, ["batch"]> loc("np.maximum"("/opt/models/programs.py":35:0))
    %4 = "fusion.max"(%1, %3) : (tensor<?x5x5x2xf32, ["batch"]>, tensor<?x5x5x2xf32, ["batch"]>) -> tensor<?x5x5x2xf32, ["batch"]> loc("np.maximum"("/opt/models/programs.py":35:0))
    %5 = "fusion.permute"(%4) {axes = [0, 3, 1, 2]} : (tensor<?x5x5x2xf32, ["batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> loc("np.maximum"("/opt/models/programs.py":35:0))
    %6 = "fusion.constant"() {value = dense<-1.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("assignment"("/opt/models/programs.py":37:0))
    %7 = "fusion.reshape"(%6) {shape = [1, 1, 1, 1]} : (tensor<f32>) -> tensor<1x1x1x1xf32> loc("assignment"("/opt/models/programs.py":37:0))
    %8 = "fusion.broadcast"(%7) {shape = [#fusion.expr<"batch">, 2, 1, 2]} : (tensor<1x1x1x1xf32>) -> tensor<?x2x1x2xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    %9 = "fusion.update_slice"(%5, %8) {starts = [0, 0, 0, 1], steps = [1, 1, 1, 1]} : (tensor<?x2x5x5xf32, ["batch"]>, tensor<?x2x1x2xf32, ["batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    return %9 : tensor<?x2x5x5xf32, ["batch"]>
  }
  func.func private @map3(%arg0: tensor<4xbf16>, %arg1: tensor<4xbf16>) -> (tensor<4xui8>, tensor<4xbf16>) attributes {domain = [4], layout0 = [0], layout1 = [0], reduced = [], schedule = "map"} {
    %0 = "fusion.mul"(%arg0, %arg1) : (tensor<4xbf16>, tensor<4xbf16>) -> tensor<4xbf16> loc("np.multiply"("/opt/models/programs.py":38:0))
    %1 = "fusion.cast"(%arg0) {dtype = ui8} : (tensor<4xbf16>) -> tensor<4xui8> loc("np.astype"("/opt/models/programs.py":38:0))
    return %1, %0 : tensor<4xui8>, tensor<4xbf16>
  }
  func.func private @map4(%arg0: tensor<2x2x3x3xf32>) -> tensor<1x3x3x2x2xf32> attributes {domain = [1, 3, 3, 2, 2], layout0 = [1, 2, 3, 4], reduced = [], schedule = "map"} {
    %0 = "fusion.reshape"(%arg0) {shape = [1, 2, 2, 3, 3]} : (tensor<2x2x3x3xf32>) -> tensor<1x2x2x3x3xf32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = "fusion.permute"(%0) {axes = [0, 3, 4, 2, 1]} : (tensor<1x2x2x3x3xf32>) -> tensor<1x3x3x2x2xf32> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    return %1 : tensor<1x3x3x2x2xf32>
  }
}
