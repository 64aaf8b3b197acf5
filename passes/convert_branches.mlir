// RUN: fusion-mlir opt %s --pass convert-branches --pass dce | filecheck %s

// A branch between two numbers becomes a select.
// CHECK-LABEL: func.func @cheap
// CHECK-NOT: fusion_cf.if
// CHECK: "fusion.neg"
// CHECK: "fusion.select"
func.func @cheap(%x: tensor<f32>, %flag: tensor<i1>) -> tensor<f32> {
  %0 = "fusion_cf.if"(%x, %flag) {regions = [@negate, @keep]} : (tensor<f32>, tensor<i1>) -> tensor<f32>
  return %0 : tensor<f32>
}
func.func private @negate(%x: tensor<f32>, %flag: tensor<i1>) -> (tensor<f32> {fusion.writes = "in0"}) {
  %0 = "fusion.neg"(%x) : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
func.func private @keep(%x: tensor<f32>, %flag: tensor<i1>) -> (tensor<f32> {fusion.writes = "in0"}) {
  return %x : tensor<f32>
}

// Work on a whole array is worth skipping.
// CHECK-LABEL: func.func @costly
// CHECK: "fusion_cf.if"
func.func @costly(%x: tensor<64xf32>, %flag: tensor<i1>) -> tensor<64xf32> {
  %0 = "fusion_cf.if"(%x, %flag) {regions = [@negate_all, @keep_all]} : (tensor<64xf32>, tensor<i1>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}
func.func private @negate_all(%x: tensor<64xf32>, %flag: tensor<i1>) -> (tensor<64xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.neg"(%x) : (tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}
func.func private @keep_all(%x: tensor<64xf32>, %flag: tensor<i1>) -> (tensor<64xf32> {fusion.writes = "in0"}) {
  return %x : tensor<64xf32>
}
