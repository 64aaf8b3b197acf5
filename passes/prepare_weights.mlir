// RUN: fusion-mlir opt %s --pass prepare-weights --target cpu-avx2 | filecheck %s

// The matmul's weight is packed in panels of 16 columns, and the square root is taken once.
// What depends on the input stays.
// CHECK-LABEL: @main(
// CHECK-SAME: tensor<2x8x16xf32> {fusion.weight = "prepared0"}
// CHECK-NOT: fusion.sqrt
// CHECK: fusion.matmul
// CHECK-NEXT: fusion.add
// CHECK-LABEL: @prepare(
// CHECK: fusion.permute{{.*}} -> tensor<2x8x16xf32>
// CHECK-NEXT: fusion.sqrt
// CHECK-NEXT: return
func.func @main(%arg0: tensor<4x8xf32>, %arg1: tensor<8x32xf32> {fusion.weight = "w"}, %arg2: tensor<4x32xf32> {fusion.weight = "b"}) -> tensor<4x32xf32> {
  %0 = "fusion.matmul"(%arg0, %arg1) : (tensor<4x8xf32>, tensor<8x32xf32>) -> tensor<4x32xf32>
  %1 = "fusion.sqrt"(%arg2) : (tensor<4x32xf32>) -> tensor<4x32xf32>
  %2 = "fusion.add"(%0, %1) : (tensor<4x32xf32>, tensor<4x32xf32>) -> tensor<4x32xf32>
  return %2 : tensor<4x32xf32>
}
