module attributes {fusion.data = {FILTERS = dense<[[[[1.000000e+00, 0.540302277, -0.416146815], [-0.989992499, -0.653643608, 0.28366217], [0.960170269, 0.753902256, -0.145500034]], [[-0.911130249, -0.839071512, 0.00442569796], [0.84385395, 0.907446801, 0.136737227], [-0.7596879, -0.957659482, -0.275163352]]], [[[0.660316706, 0.988704621, 0.408082068], [-0.547729254, -0.999960839, -0.53283304], [0.424179018, 0.991202831, 0.64691937]], [[-0.292138815, -0.962605893, -0.748057544], [0.154251456, 0.91474235, 0.83422333], [-0.0132767474, -0.848570287, -0.903692185]]]]> : tensor<2x2x3x3xf32>, HALVES = dense<[0, 16128, 16256, 16320]> : tensor<4xui16>}} {
  func.func @main(%arg0: tensor<?x2x5x5xf32, ["batch"]> {fusion.input = "images"}, %arg1: tensor<4xbf16> {fusion.input = "levels"}, %arg2: tensor<2x2x3x3xf32> {fusion.weight = "FILTERS"}, %arg3: tensor<4xbf16> {fusion.weight = "HALVES"}) -> (tensor<?x2x5x5xf32, ["batch"]> {fusion.output = "out0"}, tensor<4xbf16> {fusion.output = "out1"}, tensor<4xui8> {fusion.output = "out2"}) {
    %0 = "fusion.conv"(%arg0, %arg2) {channels_last = false, dilations = [1, 1], groups = 1 : i64, high = [1, 1], input_dilations = [1, 1], low = [1, 1], strides = [1, 1]} : (tensor<?x2x5x5xf32, ["batch"]>, tensor<2x2x3x3xf32>) -> tensor<?x2x5x5xf32, ["batch"]> loc("fm.ops.conv2d"("/opt/models/programs.py":35:0))
    %1 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("np.maximum"("/opt/models/programs.py":35:0))
    %2 = "fusion.reshape"(%1) {shape = [1, 1, 1, 1]} : (tensor<f32>) -> tensor<1x1x1x1xf32> loc("np.maximum"("/opt/models/programs.py":35:0))
    %3 = "fusion.broadcast"(%2) {shape = [#fusion.expr<"batch">, 2, 5, 5]} : (tensor<1x1x1x1xf32>) -> tensor<?x2x5x5xf32, ["batch"]> loc("np.maximum"("/opt/models/programs.py":35:0))
    %4 = "fusion.max"(%0, %3) : (tensor<?x2x5x5xf32, ["batch"]>, tensor<?x2x5x5xf32, ["batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> loc("np.maximum"("/opt/models/programs.py":35:0))
    %5 = "fusion.constant"() {value = dense<-1.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("assignment"("/opt/models/programs.py":37:0))
    %6 = "fusion.reshape"(%5) {shape = [1, 1, 1]} : (tensor<f32>) -> tensor<1x1x1xf32> loc("assignment"("/opt/models/programs.py":37:0))
    %7 = "fusion.broadcast"(%6) {shape = [#fusion.expr<"batch">, 2, 2]} : (tensor<1x1x1xf32>) -> tensor<?x2x2xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    %8 = "fusion.reshape"(%7) {shape = [#fusion.expr<"batch">, 2, 1, 2]} : (tensor<?x2x2xf32, ["batch"]>) -> tensor<?x2x1x2xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    %9 = "fusion.update_slice"(%4, %8) {starts = [0, 0, 0, 1], steps = [1, 1, 1, 1]} : (tensor<?x2x5x5xf32, ["batch"]>, tensor<?x2x1x2xf32, ["batch"]>) -> tensor<?x2x5x5xf32, ["batch"]> loc("assignment"("/opt/models/programs.py":37:0))
    %10 = "fusion.mul"(%arg1, %arg3) : (tensor<4xbf16>, tensor<4xbf16>) -> tensor<4xbf16> loc("np.multiply"("/opt/models/programs.py":38:0))
    %11 = "fusion.cast"(%arg1) {dtype = ui8} : (tensor<4xbf16>) -> tensor<4xui8> loc("np.astype"("/opt/models/programs.py":38:0))
    return %9, %10, %11 : tensor<?x2x5x5xf32, ["batch"]>, tensor<4xbf16>, tensor<4xui8>
  }
}
