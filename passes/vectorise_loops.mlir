// RUN: fusion-mlir opt %s --pass vectorise-loops --pass dce | filecheck %s

// `x[i] = exp(x[i])` runs for all `i` at once.
// CHECK-LABEL: func.func @independent
// CHECK-NOT: fusion_cf.for
// CHECK: "fusion.exp"{{.*}}tensor<7x1xf32>
func.func @independent(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion_cf.for"(%x) {count = 7, index = "i", regions = [@same]} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
func.func private @same(%x: tensor<8xf32>) -> (tensor<8xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">], shape = [1], steps = [1]} : (tensor<8xf32>) -> tensor<1xf32>
  %1 = "fusion.exp"(%0) : (tensor<1xf32>) -> tensor<1xf32>
  %2 = "fusion.update_slice"(%x, %1) {starts = [#fusion.expr<"i">], steps = [1]} : (tensor<8xf32>, tensor<1xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// `x[i + 1] = exp(x[i])` reads what the step before wrote.
// CHECK-LABEL: func.func @recurrence
// CHECK: "fusion_cf.for"
// CHECK-NOT: parallel
func.func @recurrence(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion_cf.for"(%x) {count = 7, index = "i", regions = [@next]} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
func.func private @next(%x: tensor<8xf32>) -> (tensor<8xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">], shape = [1], steps = [1]} : (tensor<8xf32>) -> tensor<1xf32>
  %1 = "fusion.exp"(%0) : (tensor<1xf32>) -> tensor<1xf32>
  %2 = "fusion.update_slice"(%x, %1) {starts = [#fusion.expr<"i + 1">], steps = [1]} : (tensor<8xf32>, tensor<1xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}
