module attributes {fusion.data = {MATRIX = dense<[[1.000000e+00, 0.540302277, -0.416146815, -0.989992499], [-0.653643608, 0.28366217, 0.960170269, 0.753902256], [-0.145500034, -0.911130249, -0.839071512, 0.00442569796], [0.84385395, 0.907446801, 0.136737227, -0.7596879], [-0.957659482, -0.275163352, 0.660316706, 0.988704621], [0.408082068, -0.547729254, -0.999960839, -0.53283304], [0.424179018, 0.991202831, 0.64691937, -0.292138815], [-0.962605893, -0.748057544, 0.154251456, 0.91474235]]> : tensor<8x4xf32>}, fusion.structure = "{'arguments': [['batch', ['dict', [[\22'ids'\22, ['tensor', 'batch.ids']], [\22'extra'\22, ['tuple', [['tensor', 'batch.extra.0'], ['tensor', 'batch.extra.1']]]]]]], ['gain', ['tensor', 'gain']]], 'results': ['dict', [[\22'odds'\22, ['tensor', 'odds']], [\22'rest'\22, ['list', [['tensor', 'rest.0'], ['tuple', [['tensor', 'rest.1.0'], ['tensor', 'rest.1.1']]]]]]]]}"} {
  func.func @main(%arg0: tensor<?xi64, ["n"]> {fusion.input = "batch.ids"}, %arg1: tensor<?xi32, ["n"]> {fusion.input = "batch.extra.0"}, %arg2: tensor<?xi1, ["n"]> {fusion.input = "batch.extra.1"}, %arg3: tensor<f32> {fusion.input = "gain"}, %arg4: tensor<10x8xf32> {fusion.weight = "TABLE"}, %arg5: tensor<1x8x8xf32> {fusion.weight = "prepared0"}) -> (tensor<?x4xf32, ["n"]> {fusion.output = "odds"}, tensor<?xi64, ["n"]> {fusion.output = "rest.0"}, tensor<5xf32> {fusion.output = "rest.1.0"}, tensor<f32> {fusion.output = "rest.1.1"}) {
    %0 = call @contraction0(%arg0, %arg4, %arg5) {boundary = "the kernel that reads this matmul is already built around a reduce", lines = ["/opt/models/programs.py:25"]} : (tensor<?xi64, ["n"]>, tensor<10x8xf32>, tensor<1x8x8xf32>) -> tensor<?x4xf32, ["n"]> loc("np.matmul"("/opt/models/programs.py":25:0))
    %1:2 = call @column_reduction1(%arg3, %0) {boundary = "its result is an output", lines = ["/opt/models/programs.py:25", "/opt/models/programs.py:26", "/opt/models/programs.py:27"]} : (tensor<f32>, tensor<?x4xf32, ["n"]>) -> (tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>) loc("np.divide"("/opt/models/programs.py":27:0))
    %2 = call @scatter2(%1#0, %arg2, %arg1) {boundary = "a scatter ends its kernel", lines = ["/opt/models/programs.py:25", "/opt/models/programs.py:28", "/opt/models/programs.py:29"]} : (tensor<?x4xf32, ["n"]>, tensor<?xi1, ["n"]>, tensor<?xi32, ["n"]>) -> tensor<5xf32> loc("np.add.at"("/opt/models/programs.py":29:0))
    %3 = call @sort3(%arg0) {boundary = "a sort ends its kernel", lines = ["/opt/models/programs.py:30"]} : (tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.sort"("/opt/models/programs.py":30:0))
    %4 = call @scan4(%3) {boundary = "a scan ends its kernel", lines = ["/opt/models/programs.py:30"]} : (tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.cumsum"("/opt/models/programs.py":30:0))
    %5 = call @whole_reduction5(%1#1) {boundary = "its result is an output", lines = ["/opt/models/programs.py:30"]} : (tensor<?x4xf32, ["n"]>) -> tensor<f32> loc("np.divide"("/opt/models/programs.py":30:0))
    return %1#0, %4, %2, %5 : tensor<?x4xf32, ["n"]>, tensor<?xi64, ["n"]>, tensor<5xf32>, tensor<f32>
  }
  func.func @prepare(%arg0: tensor<8x4xf32> {fusion.weight = "MATRIX"}) -> (tensor<1x8x8xf32> {fusion.output = "prepared0"}) {
    %0 = call @map6(%arg0) {boundary = "its result is an output", lines = ["/opt/models/programs.py:25"]} : (tensor<8x4xf32>) -> tensor<1x8x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    return %0 : tensor<1x8x8xf32>
  }
  func.func private @contraction0(%arg0: tensor<?xi64, ["n"]>, %arg1: tensor<10x8xf32>, %arg2: tensor<1x8x8xf32>) -> tensor<?x4xf32, ["n"]> attributes {domain = [#fusion.expr<"n">, 4, 8], layout0 = [0, 1], reduced = [2], schedule = "contraction"} {
    %0 = "fusion.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64> loc("indexing"("/opt/models/programs.py":25:0))
    %1 = "fusion.reshape"(%0) {shape = [1]} : (tensor<i64>) -> tensor<1xi64> loc("indexing"("/opt/models/programs.py":25:0))
    %2 = "fusion.broadcast"(%1) {shape = [#fusion.expr<"n">]} : (tensor<1xi64>) -> tensor<?xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %3 = "fusion.lt"(%arg0, %2) : (tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi1, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %4 = "fusion.constant"() {value = dense<10> : tensor<i64>} : () -> tensor<i64> loc("indexing"("/opt/models/programs.py":25:0))
    %5 = "fusion.reshape"(%4) {shape = [1]} : (tensor<i64>) -> tensor<1xi64> loc("indexing"("/opt/models/programs.py":25:0))
    %6 = "fusion.broadcast"(%5) {shape = [#fusion.expr<"n">]} : (tensor<1xi64>) -> tensor<?xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %7 = "fusion.add"(%arg0, %6) : (tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %8 = "fusion.select"(%3, %7, %arg0) : (tensor<?xi1, ["n"]>, tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %9 = "fusion.reshape"(%8) {shape = [#fusion.expr<"n">, 1]} : (tensor<?xi64, ["n"]>) -> tensor<?x1xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %10 = "fusion.broadcast"(%9) {shape = [#fusion.expr<"n">, 8]} : (tensor<?x1xi64, ["n"]>) -> tensor<?x8xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %11 = "fusion.gather"(%arg1, %10) {axis = 0 : i64, checked = true} : (tensor<10x8xf32>, tensor<?x8xi64, ["n"]>) -> tensor<?x8xf32, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %12 = "fusion.permute"(%arg2) {axes = [1, 0, 2]} : (tensor<1x8x8xf32>) -> tensor<8x1x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %13 = "fusion.reshape"(%12) {shape = [8, 8]} : (tensor<8x1x8xf32>) -> tensor<8x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %14 = "fusion.slice"(%13) {shape = [8, 4], starts = [0, 0], steps = [1, 1]} : (tensor<8x8xf32>) -> tensor<8x4xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %15 = "fusion.matmul"(%11, %14) : (tensor<?x8xf32, ["n"]>, tensor<8x4xf32>) -> tensor<?x4xf32, ["n"]> loc("np.matmul"("/opt/models/programs.py":25:0))
    return %15 : tensor<?x4xf32, ["n"]>
  }
  func.func private @column_reduction1(%arg0: tensor<f32>, %arg1: tensor<?x4xf32, ["n"]>) -> (tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>) attributes {domain = [#fusion.expr<"n">, 4], layout0 = [0, 1], layout1 = [0, 1], reduced = [1], schedule = "column_reduction"} {
    %0 = "fusion.reshape"(%arg0) {shape = [1, 1]} : (tensor<f32>) -> tensor<1x1xf32> loc("np.multiply"("/opt/models/programs.py":25:0))
    %1 = "fusion.broadcast"(%0) {shape = [#fusion.expr<"n">, 4]} : (tensor<1x1xf32>) -> tensor<?x4xf32, ["n"]> loc("np.multiply"("/opt/models/programs.py":25:0))
    %2 = "fusion.mul"(%arg1, %1) : (tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.multiply"("/opt/models/programs.py":25:0))
    %3 = "fusion.reduce"(%2) {axes = [1], kind = "max"} : (tensor<?x4xf32, ["n"]>) -> tensor<?x1xf32, ["n"]> loc("np.max"("/opt/models/programs.py":26:0))
    %4 = "fusion.broadcast"(%3) {shape = [#fusion.expr<"n">, 4]} : (tensor<?x1xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.subtract"("/opt/models/programs.py":26:0))
    %5 = "fusion.sub"(%2, %4) : (tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.subtract"("/opt/models/programs.py":26:0))
    %6 = "fusion.exp"(%5) : (tensor<?x4xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.exp"("/opt/models/programs.py":26:0))
    %7 = "fusion.reduce"(%6) {axes = [1], kind = "sum"} : (tensor<?x4xf32, ["n"]>) -> tensor<?x1xf32, ["n"]> loc("np.sum"("/opt/models/programs.py":27:0))
    %8 = "fusion.broadcast"(%7) {shape = [#fusion.expr<"n">, 4]} : (tensor<?x1xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.divide"("/opt/models/programs.py":27:0))
    %9 = "fusion.div"(%6, %8) : (tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>) -> tensor<?x4xf32, ["n"]> loc("np.divide"("/opt/models/programs.py":27:0))
    return %9, %2 : tensor<?x4xf32, ["n"]>, tensor<?x4xf32, ["n"]>
  }
  func.func private @scatter2(%arg0: tensor<?x4xf32, ["n"]>, %arg1: tensor<?xi1, ["n"]>, %arg2: tensor<?xi32, ["n"]>) -> tensor<5xf32> attributes {domain = [#fusion.expr<"n">], layout0 = [0], reduced = [0], schedule = "scatter"} {
    %0 = "fusion.constant"() {value = dense<0> : tensor<i64>} : () -> tensor<i64> loc("indexing"("/opt/models/programs.py":25:0))
    %1 = "fusion.reshape"(%0) {shape = [1]} : (tensor<i64>) -> tensor<1xi64> loc("indexing"("/opt/models/programs.py":25:0))
    %2 = "fusion.broadcast"(%1) {shape = [#fusion.expr<"n">]} : (tensor<1xi64>) -> tensor<?xi64, ["n"]> loc("indexing"("/opt/models/programs.py":25:0))
    %3 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("np.zeros"("/opt/models/programs.py":28:0))
    %4 = "fusion.reshape"(%3) {shape = [1]} : (tensor<f32>) -> tensor<1xf32> loc("np.zeros"("/opt/models/programs.py":28:0))
    %5 = "fusion.broadcast"(%4) {shape = [5]} : (tensor<1xf32>) -> tensor<5xf32> loc("np.zeros"("/opt/models/programs.py":28:0))
    %6 = "fusion.slice"(%arg0) {shape = [#fusion.expr<"n">, 1], starts = [0, 0], steps = [1, 1]} : (tensor<?x4xf32, ["n"]>) -> tensor<?x1xf32, ["n"]> loc("indexing"("/opt/models/programs.py":29:0))
    %7 = "fusion.reshape"(%6) {shape = [#fusion.expr<"n">]} : (tensor<?x1xf32, ["n"]>) -> tensor<?xf32, ["n"]> loc("indexing"("/opt/models/programs.py":29:0))
    %8 = "fusion.broadcast"(%4) {shape = [#fusion.expr<"n">]} : (tensor<1xf32>) -> tensor<?xf32, ["n"]> loc("np.where"("/opt/models/programs.py":29:0))
    %9 = "fusion.select"(%arg1, %7, %8) : (tensor<?xi1, ["n"]>, tensor<?xf32, ["n"]>, tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]> loc("np.where"("/opt/models/programs.py":29:0))
    %10 = "fusion.cast"(%arg2) {dtype = i64} : (tensor<?xi32, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.add.at"("/opt/models/programs.py":29:0))
    %11 = "fusion.lt"(%10, %2) : (tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi1, ["n"]> loc("np.add.at"("/opt/models/programs.py":29:0))
    %12 = "fusion.constant"() {value = dense<5> : tensor<i64>} : () -> tensor<i64> loc("np.add.at"("/opt/models/programs.py":29:0))
    %13 = "fusion.reshape"(%12) {shape = [1]} : (tensor<i64>) -> tensor<1xi64> loc("np.add.at"("/opt/models/programs.py":29:0))
    %14 = "fusion.broadcast"(%13) {shape = [#fusion.expr<"n">]} : (tensor<1xi64>) -> tensor<?xi64, ["n"]> loc("np.add.at"("/opt/models/programs.py":29:0))
    %15 = "fusion.add"(%10, %14) : (tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.add.at"("/opt/models/programs.py":29:0))
    %16 = "fusion.select"(%11, %15, %10) : (tensor<?xi1, ["n"]>, tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.add.at"("/opt/models/programs.py":29:0))
    %17 = "fusion.scatter"(%5, %16, %9) {axis = 0 : i64, checked = true, kind = "sum"} : (tensor<5xf32>, tensor<?xi64, ["n"]>, tensor<?xf32, ["n"]>) -> tensor<5xf32> loc("np.add.at"("/opt/models/programs.py":29:0))
    return %17 : tensor<5xf32>
  }
  func.func private @sort3(%arg0: tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> attributes {domain = [#fusion.expr<"n">], layout0 = [0], reduced = [0], schedule = "sort"} {
    %0:2 = "fusion.sort"(%arg0) {axis = 0 : i64, descending = false} : (tensor<?xi64, ["n"]>) -> (tensor<?xi64, ["n"]>, tensor<?xi64, ["n"]>) loc("np.sort"("/opt/models/programs.py":30:0))
    return %0#0 : tensor<?xi64, ["n"]>
  }
  func.func private @scan4(%arg0: tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> attributes {domain = [#fusion.expr<"n">], layout0 = [0], reduced = [0], schedule = "scan"} {
    %0 = "fusion.scan"(%arg0) {axis = 0 : i64, kind = "sum"} : (tensor<?xi64, ["n"]>) -> tensor<?xi64, ["n"]> loc("np.cumsum"("/opt/models/programs.py":30:0))
    return %0 : tensor<?xi64, ["n"]>
  }
  func.func private @whole_reduction5(%arg0: tensor<?x4xf32, ["n"]>) -> tensor<f32> attributes {domain = [#fusion.expr<"n">, 4], layout0 = [], reduced = [0, 1], schedule = "whole_reduction"} {
    %0 = "fusion.reduce"(%arg0) {axes = [0, 1], kind = "sum"} : (tensor<?x4xf32, ["n"]>) -> tensor<1x1xf32> loc("np.sum"("/opt/models/programs.py":30:0))
    %1 = "fusion.reshape"(%0) {shape = []} : (tensor<1x1xf32>) -> tensor<f32> loc("np.sum"("/opt/models/programs.py":30:0))
    %2 = "fusion.size"() {value = #fusion.expr<"n">} : () -> tensor<i64> loc("np.divide"("/opt/models/programs.py":30:0))
    %3 = "fusion.cast"(%2) {dtype = f32} : (tensor<i64>) -> tensor<f32> loc("np.divide"("/opt/models/programs.py":30:0))
    %4 = "fusion.div"(%1, %3) : (tensor<f32>, tensor<f32>) -> tensor<f32> loc("np.divide"("/opt/models/programs.py":30:0))
    return %4 : tensor<f32>
  }
  func.func private @map6(%arg0: tensor<8x4xf32>) -> tensor<1x8x8xf32> attributes {domain = [1, 8, 8], layout0 = [1, 2], reduced = [], schedule = "map"} {
    %0 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %1 = "fusion.pad"(%arg0, %0) {high = [0, 4], interior = [0, 0], low = [0, 0]} : (tensor<8x4xf32>, tensor<f32>) -> tensor<8x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %2 = "fusion.reshape"(%1) {shape = [8, 1, 8]} : (tensor<8x8xf32>) -> tensor<8x1x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    %3 = "fusion.permute"(%2) {axes = [1, 0, 2]} : (tensor<8x1x8xf32>) -> tensor<1x8x8xf32> loc("np.matmul"("/opt/models/programs.py":25:0))
    return %3 : tensor<1x8x8xf32>
  }
}
