// RUN: fusion-mlir opt %s --pass dce | filecheck %s

// The unused argument stays.
// CHECK-LABEL: @dead_chain(
// CHECK-SAME: %arg1
// CHECK-NEXT: "fusion.neg"(%arg0)
// CHECK-NEXT: return %0
func.func @dead_chain(%arg0: tensor<8xf32>, %arg1: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion.neg"(%arg0) : (tensor<8xf32>) -> tensor<8xf32>
  %1 = "fusion.exp"(%arg1) : (tensor<8xf32>) -> tensor<8xf32>
  %2 = "fusion.abs"(%1) : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @one_result_keeps_an_operation(
// CHECK-NEXT: fusion.sort
// CHECK-NEXT: return %0#1
func.func @one_result_keeps_an_operation(%arg0: tensor<8xf32>) -> tensor<8xi64> {
  %0:2 = "fusion.sort"(%arg0) {axis = 0, descending = false} : (tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi64>)
  return %0#1 : tensor<8xi64>
}

// CHECK-LABEL: @requirement_survives(
// CHECK-SAME: #fusion.expr<"n">, "==", 8
// CHECK-NEXT: return %arg0
func.func @requirement_survives(%arg0: tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]> {
  %0 = "fusion.reshape"(%arg0) {shape = [8]} : (tensor<?xf32, ["n"]>) -> tensor<8xf32>
  return %arg0 : tensor<?xf32, ["n"]>
}

// CHECK-LABEL: @calls(
// CHECK-NEXT: call @used
// CHECK-NEXT: return
// CHECK: private @used
// CHECK-NOT: @unused
func.func @calls(%x: tensor<f32>) -> tensor<f32> {
  %0 = call @unused(%x) : (tensor<f32>) -> tensor<f32>
  %1 = call @used(%x) : (tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}
func.func private @used(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func private @unused(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
