// RUN: fusion-mlir opt %s --pass expand-nonzero --target cuda | filecheck %s

// CHECK-LABEL: @positions(
// CHECK: "fusion.scan"
// CHECK: "fusion.scatter"
// CHECK-NOT: fusion.nonzero
func.func @positions(%arg0: tensor<100xi1>) -> tensor<100xi64> {
  %0 = "fusion.nonzero"(%arg0) {axis = 0} : (tensor<100xi1>) -> tensor<100xi64>
  return %0 : tensor<100xi64>
}
