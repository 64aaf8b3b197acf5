// RUN: fusion-mlir opt %s --pass cse | filecheck %s

// CHECK-LABEL: @chains_merge(
// CHECK-NEXT: fusion.exp
// CHECK-NEXT: fusion.neg
// CHECK-NEXT: return %1, %1
func.func @chains_merge(%arg0: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = "fusion.exp"(%arg0) : (tensor<8xf32>) -> tensor<8xf32>
  %1 = "fusion.neg"(%0) : (tensor<8xf32>) -> tensor<8xf32>
  %2 = "fusion.exp"(%arg0) : (tensor<8xf32>) -> tensor<8xf32>
  %3 = "fusion.neg"(%2) : (tensor<8xf32>) -> tensor<8xf32>
  return %1, %3 : tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @commuted_operands(
// CHECK-NEXT: fusion.mul
// CHECK-NEXT: return %0, %0
func.func @commuted_operands(%arg0: tensor<8xf32>, %arg1: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = "fusion.mul"(%arg0, %arg1) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %1 = "fusion.mul"(%arg1, %arg0) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}

// The larger of 0.0 and -0.0 may depend on the order.
// CHECK-LABEL: @order_matters_elsewhere(
// CHECK: return %0, %1, %2, %3
func.func @order_matters_elsewhere(%arg0: tensor<8xf32>, %arg1: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) {
  %0 = "fusion.sub"(%arg0, %arg1) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %1 = "fusion.sub"(%arg1, %arg0) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %2 = "fusion.max"(%arg0, %arg1) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %3 = "fusion.max"(%arg1, %arg0) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %0, %1, %2, %3 : tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @several_results(
// CHECK-NEXT: fusion.sort
// CHECK-NEXT: return %0#0, %0#1
func.func @several_results(%arg0: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi64>) {
  %0:2 = "fusion.sort"(%arg0) {axis = 0, descending = false} : (tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi64>)
  %1:2 = "fusion.sort"(%arg0) {axis = 0, descending = false} : (tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi64>)
  return %0#0, %1#1 : tensor<8xf32>, tensor<8xi64>
}

// CHECK-LABEL: @attributes_differ(
// CHECK: return %0, %1
func.func @attributes_differ(%arg0: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %0 = "fusion.scan"(%arg0) {axis = 0, kind = "sum"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %1 = "fusion.scan"(%arg0) {axis = 1, kind = "sum"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %0, %1 : tensor<2x3xf32>, tensor<2x3xf32>
}

// CHECK-LABEL: @constants_by_their_bits(
// CHECK: return %0, %1, %2, %2
func.func @constants_by_their_bits() -> (tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>) {
  %0 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.constant"() {value = dense<-0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %2 = "fusion.constant"() {value = dense<0x7FC00000> : tensor<f32>} : () -> tensor<f32>
  %3 = "fusion.constant"() {value = dense<0x7FC00000> : tensor<f32>} : () -> tensor<f32>
  return %0, %1, %2, %3 : tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @random_draws_stay_apart(
// CHECK: return %0, %1
func.func @random_draws_stay_apart() -> (tensor<ui64>, tensor<ui64>) {
  %0 = "fusion.scalar"() {dtype = ui64, name = "random.0"} : () -> tensor<ui64>
  %1 = "fusion.scalar"() {dtype = ui64, name = "random.1"} : () -> tensor<ui64>
  return %0, %1 : tensor<ui64>, tensor<ui64>
}
