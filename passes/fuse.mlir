// RUN: fusion-mlir opt %s --pass fuse --target cpu-avx2 | filecheck %s

// A value that is also returned is stored by the kernel that reads it.
// CHECK-LABEL: @several_outputs(
// CHECK-NEXT: %0:2 = call @map
// CHECK-NEXT: return
func.func @several_outputs(%arg0: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %0 = "fusion.exp"(%arg0) : (tensor<64xf32>) -> tensor<64xf32>
  %1 = "fusion.mul"(%0, %0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %0, %1 : tensor<64xf32>, tensor<64xf32>
}

// CHECK-LABEL: @views_fold_in(
// CHECK-NEXT: call @transpose
// CHECK-NEXT: return
func.func @views_fold_in(%arg0: tensor<64x64xf32>) -> tensor<64x32xf32> {
  %0 = "fusion.slice"(%arg0) {shape = [32, 64], starts = [0, 0], steps = [2, 1]} : (tensor<64x64xf32>) -> tensor<32x64xf32>
  %1 = "fusion.permute"(%0) {axes = [1, 0]} : (tensor<32x64xf32>) -> tensor<64x32xf32>
  %2 = "fusion.slice"(%arg0) {shape = [64, 32], starts = [0, 32], steps = [1, 1]} : (tensor<64x64xf32>) -> tensor<64x32xf32>
  %3 = "fusion.add"(%1, %2) : (tensor<64x32xf32>, tensor<64x32xf32>) -> tensor<64x32xf32>
  return %3 : tensor<64x32xf32>
}

// CHECK-LABEL: @prologue_and_epilogue(
// CHECK-NEXT: call @column_reduction
// CHECK-NEXT: return
func.func @prologue_and_epilogue(%arg0: tensor<64x64xf32>) -> tensor<1x64xf32> {
  %0 = "fusion.mul"(%arg0, %arg0) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = "fusion.reduce"(%0) {axes = [0], kind = "sum"} : (tensor<64x64xf32>) -> tensor<1x64xf32>
  %2 = "fusion.sqrt"(%1) : (tensor<1x64xf32>) -> tensor<1x64xf32>
  return %2 : tensor<1x64xf32>
}

// CHECK-LABEL: @dependent_reductions(
// CHECK-NEXT: call @row_reduction
// CHECK-NEXT: return
func.func @dependent_reductions(%arg0: tensor<8x256xf32>) -> tensor<8x256xf32> {
  %0 = "fusion.reduce"(%arg0) {axes = [1], kind = "max"} : (tensor<8x256xf32>) -> tensor<8x1xf32>
  %1 = "fusion.broadcast"(%0) {shape = [8, 256]} : (tensor<8x1xf32>) -> tensor<8x256xf32>
  %2 = "fusion.sub"(%arg0, %1) : (tensor<8x256xf32>, tensor<8x256xf32>) -> tensor<8x256xf32>
  %3 = "fusion.exp"(%2) : (tensor<8x256xf32>) -> tensor<8x256xf32>
  %4 = "fusion.reduce"(%3) {axes = [1], kind = "sum"} : (tensor<8x256xf32>) -> tensor<8x1xf32>
  %5 = "fusion.broadcast"(%4) {shape = [8, 256]} : (tensor<8x1xf32>) -> tensor<8x256xf32>
  %6 = "fusion.div"(%3, %5) : (tensor<8x256xf32>, tensor<8x256xf32>) -> tensor<8x256xf32>
  return %6 : tensor<8x256xf32>
}

// CHECK-LABEL: @matmul_epilogue(
// CHECK-NEXT: call @contraction
// CHECK-NEXT: return
func.func @matmul_epilogue(%arg0: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "fusion.matmul"(%arg0, %arg0) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = "fusion.tanh"(%0) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  return %1 : tensor<64x64xf32>
}

// Each row would need every column's maximum.
// CHECK-LABEL: @other_rows_stay_apart(
// CHECK-NEXT: call @column_reduction{{.*}}has other rows
// CHECK-NEXT: call @row_reduction
// CHECK-NEXT: return
func.func @other_rows_stay_apart(%arg0: tensor<256x256xf32>) -> tensor<256x1xf32> {
  %0 = "fusion.reduce"(%arg0) {axes = [0], kind = "max"} : (tensor<256x256xf32>) -> tensor<1x256xf32>
  %1 = "fusion.broadcast"(%0) {shape = [256, 256]} : (tensor<1x256xf32>) -> tensor<256x256xf32>
  %2 = "fusion.sub"(%arg0, %1) : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %3 = "fusion.reduce"(%2) {axes = [1], kind = "sum"} : (tensor<256x256xf32>) -> tensor<256x1xf32>
  return %3 : tensor<256x1xf32>
}

// CHECK-LABEL: @equal_kernels_share_a_function(
// CHECK-NEXT: call @[[KERNEL:contraction[0-9]+]](
// CHECK-NEXT: call @[[KERNEL]](
// CHECK-NEXT: return
func.func @equal_kernels_share_a_function(%arg0: tensor<64x64xf32>, %arg1: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "fusion.matmul"(%arg0, %arg1) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = "fusion.tanh"(%0) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  %2 = "fusion.matmul"(%1, %arg1) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %3 = "fusion.tanh"(%2) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  return %3 : tensor<64x64xf32>
}
