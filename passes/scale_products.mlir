// RUN: fusion-mlir opt %s --pass scale-products | filecheck %s

// CHECK-LABEL: @two_levels(
// CHECK: kind = "prod"} : (tensor<5x208xf32>) -> tensor<5x1xf32>
// CHECK: kind = "sum"} : (tensor<5x208xi32>) -> tensor<5x1xi32>
// CHECK: kind = "prod"} : (tensor<5xf32>) -> tensor<1xf32>
// CHECK: kind = "sum"} : (tensor<5xi64>) -> tensor<1xi64>
func.func @two_levels(%arg0: tensor<1000xf32>) -> tensor<1xf32> {
  %0 = "fusion.reduce"(%arg0) {axes = [0], kind = "prod"} : (tensor<1000xf32>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}

// CHECK-LABEL: @two_factors_have_one_order(
// CHECK-NEXT: "fusion.reduce"(%arg0)
// CHECK-NEXT: return %0
func.func @two_factors_have_one_order(%arg0: tensor<2xf32>) -> tensor<1xf32> {
  %0 = "fusion.reduce"(%arg0) {axes = [0], kind = "prod"} : (tensor<2xf32>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}

// CHECK-LABEL: @integers_wrap(
// CHECK-NEXT: "fusion.reduce"(%arg0)
// CHECK-NEXT: return %0
func.func @integers_wrap(%arg0: tensor<1000xi32>) -> tensor<1xi32> {
  %0 = "fusion.reduce"(%arg0) {axes = [0], kind = "prod"} : (tensor<1000xi32>) -> tensor<1xi32>
  return %0 : tensor<1xi32>
}
