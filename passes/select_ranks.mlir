// RUN: fusion-mlir opt %s --pass select-ranks | filecheck %s

// CHECK-LABEL: @last_three_reversed(
// CHECK-NEXT: "fusion.partition"(%arg0) {axis = 0 : i64, count = 3 : i64, descending = false, start = 97 : i64, whole = false}
// CHECK-NEXT: starts = [2], steps = [-1]
func.func @last_three_reversed(%arg0: tensor<100xf32>) -> tensor<3xi64> {
  %0:2 = "fusion.sort"(%arg0) {axis = 0, descending = false} : (tensor<100xf32>) -> (tensor<100xf32>, tensor<100xi64>)
  %1 = "fusion.slice"(%0#1) {shape = [3], starts = [99], steps = [-1]} : (tensor<100xi64>) -> tensor<3xi64>
  return %1 : tensor<3xi64>
}

// CHECK-LABEL: @all_values_are_needed(
// CHECK-NEXT: "fusion.sort"(%arg0)
func.func @all_values_are_needed(%arg0: tensor<100xf32>) -> (tensor<100xf32>, tensor<3xi64>) {
  %0:2 = "fusion.sort"(%arg0) {axis = 0, descending = false} : (tensor<100xf32>) -> (tensor<100xf32>, tensor<100xi64>)
  %1 = "fusion.slice"(%0#1) {shape = [3], starts = [0], steps = [1]} : (tensor<100xi64>) -> tensor<3xi64>
  return %0#0, %1 : tensor<100xf32>, tensor<3xi64>
}
