// RUN: fusion-mlir opt %s --pass fuse --pass fuse-attention --target cpu-avx2 | filecheck %s

// CHECK-LABEL: @scores_are_not_stored(
// CHECK-NEXT: call @attention
// CHECK-NEXT: return
func.func @scores_are_not_stored(%arg0: tensor<32x16xf32>, %arg1: tensor<16x64xf32>, %arg2: tensor<64x16xf32>) -> tensor<32x16xf32> {
  %0 = "fusion.matmul"(%arg0, %arg1) : (tensor<32x16xf32>, tensor<16x64xf32>) -> tensor<32x64xf32>
  %1 = "fusion.reduce"(%0) {axes = [1], kind = "max"} : (tensor<32x64xf32>) -> tensor<32x1xf32>
  %2 = "fusion.broadcast"(%1) {shape = [32, 64]} : (tensor<32x1xf32>) -> tensor<32x64xf32>
  %3 = "fusion.sub"(%0, %2) : (tensor<32x64xf32>, tensor<32x64xf32>) -> tensor<32x64xf32>
  %4 = "fusion.exp"(%3) : (tensor<32x64xf32>) -> tensor<32x64xf32>
  %5 = "fusion.reduce"(%4) {axes = [1], kind = "sum"} : (tensor<32x64xf32>) -> tensor<32x1xf32>
  %6 = "fusion.broadcast"(%5) {shape = [32, 64]} : (tensor<32x1xf32>) -> tensor<32x64xf32>
  %7 = "fusion.div"(%4, %6) : (tensor<32x64xf32>, tensor<32x64xf32>) -> tensor<32x64xf32>
  %8 = "fusion.matmul"(%7, %arg2) : (tensor<32x64xf32>, tensor<64x16xf32>) -> tensor<32x16xf32>
  return %8 : tensor<32x16xf32>
}

// A softmax down the columns needs every row of the scores.
// CHECK-LABEL: @columns_stay_apart(
// CHECK-NEXT: call @contraction
// CHECK-NEXT: call @column_reduction
// CHECK-NEXT: call @contraction
func.func @columns_stay_apart(%arg0: tensor<64x16xf32>, %arg1: tensor<16x64xf32>, %arg2: tensor<64x16xf32>) -> tensor<64x16xf32> {
  %0 = "fusion.matmul"(%arg0, %arg1) : (tensor<64x16xf32>, tensor<16x64xf32>) -> tensor<64x64xf32>
  %1 = "fusion.reduce"(%0) {axes = [0], kind = "max"} : (tensor<64x64xf32>) -> tensor<1x64xf32>
  %2 = "fusion.broadcast"(%1) {shape = [64, 64]} : (tensor<1x64xf32>) -> tensor<64x64xf32>
  %3 = "fusion.sub"(%0, %2) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %4 = "fusion.matmul"(%3, %arg2) : (tensor<64x64xf32>, tensor<64x16xf32>) -> tensor<64x16xf32>
  return %4 : tensor<64x16xf32>
}
