// RUN: fusion-mlir opt %s --pass drop-checks | filecheck %s

// CHECK-LABEL: @operand_passes_through(
// CHECK-NEXT: "fusion.neg"(%arg0)
// CHECK-NEXT: return %0
func.func @operand_passes_through(%arg0: tensor<4xf32>, %arg1: tensor<2xi1>) -> tensor<4xf32> {
  %0 = "fusion.check"(%arg0, %arg1) {checked = true, error = "ValueError", message = "no"} : (tensor<4xf32>, tensor<2xi1>) -> tensor<4xf32>
  %1 = "fusion.neg"(%0) : (tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
