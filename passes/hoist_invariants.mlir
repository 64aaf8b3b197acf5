// RUN: fusion-mlir opt %s --pass hoist-invariants --pass dce | filecheck %s

// The exponential of `w` leaves the loop. Its negation costs less than a load, and stays.
// CHECK-LABEL: func.func @main
// CHECK: "fusion.exp"
// CHECK: "fusion_cf.for"
// CHECK-LABEL: func.func private @step0
// CHECK-NOT: fusion.exp
// CHECK: "fusion.neg"
// CHECK: "fusion.tanh"
func.func @main(%x: tensor<64xf32>, %w: tensor<64xf32>) -> tensor<64xf32> {
  %0 = "fusion_cf.for"(%x, %w) {count = 9, index = "i", regions = [@step]} : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}
func.func private @step(%x: tensor<64xf32>, %w: tensor<64xf32>) -> (tensor<64xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.exp"(%w) : (tensor<64xf32>) -> tensor<64xf32>
  %1 = "fusion.neg"(%0) : (tensor<64xf32>) -> tensor<64xf32>
  %2 = "fusion.mul"(%x, %1) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %3 = "fusion.tanh"(%2) : (tensor<64xf32>) -> tensor<64xf32>
  return %3 : tensor<64xf32>
}
