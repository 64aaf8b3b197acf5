// RUN: fusion-mlir opt %s --pass simplify | filecheck %s

// CHECK-LABEL: @constants_wrap(
// CHECK-NEXT: dense<44> : tensor<i8>
// CHECK-NEXT: return %0
func.func @constants_wrap() -> tensor<i8> {
  %0 = "fusion.constant"() {value = dense<100> : tensor<i8>} : () -> tensor<i8>
  %1 = "fusion.constant"() {value = dense<3> : tensor<i8>} : () -> tensor<i8>
  %2 = "fusion.mul"(%0, %1) : (tensor<i8>, tensor<i8>) -> tensor<i8>
  return %2 : tensor<i8>
}

// CHECK-LABEL: @cast_saturates(
// CHECK-NEXT: dense<127> : tensor<i8>
// CHECK-NEXT: return %0
func.func @cast_saturates() -> tensor<i8> {
  %0 = "fusion.constant"() {value = dense<1.000000e+09> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.cast"(%0) {dtype = i8} : (tensor<f32>) -> tensor<i8>
  return %1 : tensor<i8>
}

// NumPy's exp may round otherwise than the kernel's.
// CHECK-LABEL: @maths_is_not_folded(
// CHECK-NEXT: fusion.constant
// CHECK-NEXT: "fusion.exp"(%0)
func.func @maths_is_not_folded() -> tensor<f32> {
  %0 = "fusion.constant"() {value = dense<1.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.exp"(%0) : (tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}

// CHECK-LABEL: @neutral_operands(
// CHECK-NEXT: return %arg0, %arg1
func.func @neutral_operands(%arg0: tensor<f32>, %arg1: tensor<i32>) -> (tensor<f32>, tensor<i32>) {
  %0 = "fusion.constant"() {value = dense<1.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.mul"(%0, %arg0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %2 = "fusion.constant"() {value = dense<-0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %3 = "fusion.add"(%1, %2) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %4 = "fusion.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %5 = "fusion.add"(%arg1, %4) : (tensor<i32>, tensor<i32>) -> tensor<i32>
  return %3, %5 : tensor<f32>, tensor<i32>
}

// -0.0 + 0.0 is 0.0, and inf * 0.0 is NaN.
// CHECK-LABEL: @float_zero_is_not_neutral(
// CHECK: "fusion.add"(%arg0
// CHECK: "fusion.mul"(%arg0
func.func @float_zero_is_not_neutral(%arg0: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %0 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.add"(%arg0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %2 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %3 = "fusion.mul"(%arg0, %2) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %1, %3 : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @integer_zero_absorbs(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: return %0
func.func @integer_zero_absorbs(%arg0: tensor<i32>) -> tensor<i32> {
  %0 = "fusion.constant"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %1 = "fusion.mul"(%arg0, %0) : (tensor<i32>, tensor<i32>) -> tensor<i32>
  return %1 : tensor<i32>
}

// CHECK-LABEL: @power_of_two_divisor(
// CHECK-NEXT: dense<1.250000e-01>
// CHECK-NEXT: "fusion.mul"(%arg0, %0)
func.func @power_of_two_divisor(%arg0: tensor<f32>) -> tensor<f32> {
  %0 = "fusion.constant"() {value = dense<8.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.div"(%arg0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}

// The reciprocal of 3 is inexact, that of 2^127 is subnormal, and integers truncate.
// CHECK-LABEL: @other_divisors_stay(
// CHECK-COUNT-3: fusion.div
func.func @other_divisors_stay(%arg0: tensor<f32>, %arg1: tensor<i32>) -> (tensor<f32>, tensor<f32>, tensor<i32>) {
  %0 = "fusion.constant"() {value = dense<3.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.div"(%arg0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %2 = "fusion.constant"() {value = dense<1.70141183E+38> : tensor<f32>} : () -> tensor<f32>
  %3 = "fusion.div"(%arg0, %2) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %4 = "fusion.constant"() {value = dense<8> : tensor<i32>} : () -> tensor<i32>
  %5 = "fusion.div"(%arg1, %4) : (tensor<i32>, tensor<i32>) -> tensor<i32>
  return %1, %3, %5 : tensor<f32>, tensor<f32>, tensor<i32>
}

// CHECK-LABEL: @widening_round_trip(
// CHECK-NEXT: return %arg0
func.func @widening_round_trip(%arg0: tensor<f32>) -> tensor<f32> {
  %0 = "fusion.cast"(%arg0) {dtype = f64} : (tensor<f32>) -> tensor<f64>
  %1 = "fusion.cast"(%0) {dtype = f32} : (tensor<f64>) -> tensor<f32>
  return %1 : tensor<f32>
}

// The first rounds; the second saturates, where a direct cast would wrap.
// CHECK-LABEL: @lossy_round_trips_stay(
// CHECK-COUNT-4: fusion.cast
func.func @lossy_round_trips_stay(%arg0: tensor<f32>, %arg1: tensor<i32>) -> (tensor<f32>, tensor<i8>) {
  %0 = "fusion.cast"(%arg0) {dtype = f16} : (tensor<f32>) -> tensor<f16>
  %1 = "fusion.cast"(%0) {dtype = f32} : (tensor<f16>) -> tensor<f32>
  %2 = "fusion.cast"(%arg1) {dtype = f64} : (tensor<i32>) -> tensor<f64>
  %3 = "fusion.cast"(%2) {dtype = i8} : (tensor<f64>) -> tensor<i8>
  return %1, %3 : tensor<f32>, tensor<i8>
}

// CHECK-LABEL: @bitcasts_cancel(
// CHECK-NEXT: return %arg0
func.func @bitcasts_cancel(%arg0: tensor<f32>) -> tensor<f32> {
  %0 = "fusion.bitcast"(%arg0) {dtype = i32} : (tensor<f32>) -> tensor<i32>
  %1 = "fusion.bitcast"(%0) {dtype = f32} : (tensor<i32>) -> tensor<f32>
  return %1 : tensor<f32>
}

// CHECK-LABEL: @cube(
// CHECK-NEXT: "fusion.mul"(%arg0, %arg0)
// CHECK-NEXT: "fusion.mul"(%0, %arg0)
// CHECK-NEXT: return %1
func.func @cube(%arg0: tensor<f32>) -> tensor<f32> {
  %0 = "fusion.constant"() {value = dense<3.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.pow"(%arg0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}

// CHECK-LABEL: @large_power_stays(
// CHECK: fusion.pow
func.func @large_power_stays(%arg0: tensor<f32>) -> tensor<f32> {
  %0 = "fusion.constant"() {value = dense<9.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.pow"(%arg0, %0) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}

// CHECK-LABEL: @views_cancel(
// CHECK-NEXT: return %arg0
func.func @views_cancel(%arg0: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = "fusion.permute"(%arg0) {axes = [1, 0]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = "fusion.reshape"(%0) {shape = [6]} : (tensor<3x2xf32>) -> tensor<6xf32>
  %2 = "fusion.reshape"(%1) {shape = [3, 2]} : (tensor<6xf32>) -> tensor<3x2xf32>
  %3 = "fusion.permute"(%2) {axes = [1, 0]} : (tensor<3x2xf32>) -> tensor<2x3xf32>
  return %3 : tensor<2x3xf32>
}

// CHECK-LABEL: @square_transpose_stays(
// CHECK-NEXT: fusion.permute
func.func @square_transpose_stays(%arg0: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = "fusion.permute"(%arg0) {axes = [1, 0]} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  return %0 : tensor<3x3xf32>
}

// CHECK-LABEL: @slices_merge(
// CHECK-NEXT: "fusion.slice"(%arg0) {shape = [2], starts = [5], steps = [-2]}
// CHECK-NEXT: return %0
func.func @slices_merge(%arg0: tensor<8xf32>) -> tensor<2xf32> {
  %0 = "fusion.slice"(%arg0) {shape = [4], starts = [7], steps = [-2]} : (tensor<8xf32>) -> tensor<4xf32>
  %1 = "fusion.slice"(%0) {shape = [2], starts = [1], steps = [1]} : (tensor<4xf32>) -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// CHECK-LABEL: @reversal_stays(
// CHECK-NEXT: fusion.slice
func.func @reversal_stays(%arg0: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion.slice"(%arg0) {shape = [8], starts = [7], steps = [-1]} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @broadcast_moves_last(
// CHECK-NEXT: "fusion.exp"(%arg0)
// CHECK-NEXT: "fusion.reshape"(%0) {shape = [1, 2]}
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [3, 2]}
// CHECK-NEXT: return %2
func.func @broadcast_moves_last(%arg0: tensor<2x1xf32>) -> tensor<3x2xf32> {
  %0 = "fusion.broadcast"(%arg0) {shape = [2, 3]} : (tensor<2x1xf32>) -> tensor<2x3xf32>
  %1 = "fusion.exp"(%0) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = "fusion.permute"(%1) {axes = [1, 0]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  return %2 : tensor<3x2xf32>
}

// CHECK-LABEL: @outer_sum_stays(
// CHECK-NEXT: "fusion.broadcast"(%arg0)
// CHECK-NEXT: "fusion.broadcast"(%arg1)
// CHECK-NEXT: "fusion.add"(%0, %1)
func.func @outer_sum_stays(%arg0: tensor<2x1xf32>, %arg1: tensor<1x3xf32>) -> tensor<2x3xf32> {
  %0 = "fusion.broadcast"(%arg0) {shape = [2, 3]} : (tensor<2x1xf32>) -> tensor<2x3xf32>
  %1 = "fusion.broadcast"(%arg1) {shape = [2, 3]} : (tensor<1x3xf32>) -> tensor<2x3xf32>
  %2 = "fusion.add"(%0, %1) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return %2 : tensor<2x3xf32>
}

// Within it, beside it, and across its edge.
// CHECK-LABEL: @slices_of_an_update(
// CHECK-NEXT: %0 = "fusion.update_slice"
// CHECK-NEXT: %1 = "fusion.slice"(%arg0)
// CHECK-NEXT: %2 = "fusion.slice"(%0)
// CHECK-NEXT: return %arg1, %1, %2
func.func @slices_of_an_update(%arg0: tensor<8xf32>, %arg1: tensor<2xf32>) -> (tensor<2xf32>, tensor<3xf32>, tensor<2xf32>) {
  %0 = "fusion.update_slice"(%arg0, %arg1) {starts = [3], steps = [1]} : (tensor<8xf32>, tensor<2xf32>) -> tensor<8xf32>
  %1 = "fusion.slice"(%0) {shape = [2], starts = [3], steps = [1]} : (tensor<8xf32>) -> tensor<2xf32>
  %2 = "fusion.slice"(%0) {shape = [3], starts = [5], steps = [1]} : (tensor<8xf32>) -> tensor<3xf32>
  %3 = "fusion.slice"(%0) {shape = [2], starts = [2], steps = [1]} : (tensor<8xf32>) -> tensor<2xf32>
  return %1, %2, %3 : tensor<2xf32>, tensor<3xf32>, tensor<2xf32>
}

// CHECK-LABEL: @slice_of_a_concat(
// CHECK-NEXT: return %arg1
func.func @slice_of_a_concat(%arg0: tensor<?xf32, ["n"]>, %arg1: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion.concat"(%arg0, %arg1) {axis = 0} : (tensor<?xf32, ["n"]>, tensor<8xf32>) -> tensor<?xf32, ["n + 8"]>
  %1 = "fusion.slice"(%0) {shape = [8], starts = [#fusion.expr<"n">], steps = [1]} : (tensor<?xf32, ["n + 8"]>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}

// CHECK-LABEL: @unprovable_slice_stays(
// CHECK-NEXT: fusion.concat
// CHECK-NEXT: "fusion.slice"(%0)
func.func @unprovable_slice_stays(%arg0: tensor<?xf32, ["n"]>, %arg1: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion.concat"(%arg0, %arg1) {axis = 0} : (tensor<?xf32, ["n"]>, tensor<8xf32>) -> tensor<?xf32, ["n + 8"]>
  %1 = "fusion.slice"(%0) {shape = [8], starts = [0], steps = [1]} : (tensor<?xf32, ["n + 8"]>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}

// CHECK-LABEL: @slice_of_a_pad(
// CHECK-NEXT: return %arg0
func.func @slice_of_a_pad(%arg0: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion.constant"() {value = dense<0.000000e+00> : tensor<f32>} : () -> tensor<f32>
  %1 = "fusion.pad"(%arg0, %0) {high = [1], interior = [1], low = [2]} : (tensor<8xf32>, tensor<f32>) -> tensor<18xf32>
  %2 = "fusion.slice"(%1) {shape = [8], starts = [2], steps = [2]} : (tensor<18xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// CHECK-LABEL: @reduce_of_one_element(
// CHECK-NEXT: return %arg0
func.func @reduce_of_one_element(%arg0: tensor<2x1xi32>) -> tensor<2x1xi32> {
  %0 = "fusion.reduce"(%arg0) {axes = [1], kind = "sum"} : (tensor<2x1xi32>) -> tensor<2x1xi32>
  return %0 : tensor<2x1xi32>
}

// A sum of copies rounds at each step, so it stays.
// CHECK-LABEL: @extremum_of_a_broadcast(
// CHECK-NEXT: fusion.broadcast
// CHECK-NEXT: kind = "sum"
// CHECK-NEXT: return %arg0, %1
func.func @extremum_of_a_broadcast(%arg0: tensor<2x1xf32>) -> (tensor<2x1xf32>, tensor<2x1xf32>) {
  %0 = "fusion.broadcast"(%arg0) {shape = [2, 3]} : (tensor<2x1xf32>) -> tensor<2x3xf32>
  %1 = "fusion.reduce"(%0) {axes = [1], kind = "max"} : (tensor<2x3xf32>) -> tensor<2x1xf32>
  %2 = "fusion.reduce"(%0) {axes = [1], kind = "sum"} : (tensor<2x3xf32>) -> tensor<2x1xf32>
  return %1, %2 : tensor<2x1xf32>, tensor<2x1xf32>
}
