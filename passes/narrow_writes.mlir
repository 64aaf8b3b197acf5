// RUN: fusion-mlir opt %s --pass narrow-writes --pass dce | filecheck %s

// `x[1][2:4] = v` stores two elements, not the row.
// CHECK-LABEL: @nested
// CHECK-NOT: fusion.update_slice
// CHECK: "fusion.store"(%arg0, {{.*}}) {starts = [1, 2], steps = [1, 1]} : (tensor<4x8xf32>, tensor<1x2xf32>,
func.func @nested(%x: tensor<4x8xf32> {fusion.input = "x"}, %v: tensor<2xf32>)
    -> (tensor<4x8xf32> {fusion.writes = "x"}) {
  %0 = "fusion.slice"(%x) {starts = [1, 0], shape = [1, 8], steps = [1, 1]} : (tensor<4x8xf32>) -> tensor<1x8xf32>
  %1 = "fusion.reshape"(%0) {shape = [8]} : (tensor<1x8xf32>) -> tensor<8xf32>
  %2 = "fusion.update_slice"(%1, %v) {starts = [2], steps = [1]} : (tensor<8xf32>, tensor<2xf32>) -> tensor<8xf32>
  %3 = "fusion.reshape"(%2) {shape = [1, 8]} : (tensor<8xf32>) -> tensor<1x8xf32>
  %4 = "fusion.update_slice"(%x, %3) {starts = [1, 0], steps = [1, 1]} : (tensor<4x8xf32>, tensor<1x8xf32>) -> tensor<4x8xf32>
  return %4 : tensor<4x8xf32>
}

// `x[mask] = v` is a masked store.
// CHECK-LABEL: @masked
// CHECK: "fusion.store"(%arg0, %arg2, %arg1)
func.func @masked(%x: tensor<8xf32> {fusion.input = "x"}, %mask: tensor<8xi1>, %v: tensor<8xf32>)
    -> (tensor<8xf32> {fusion.writes = "x"}) {
  %0 = "fusion.select"(%mask, %v, %x) : (tensor<8xi1>, tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// An input that is overwritten whole needs no store, and an update that is only returned stays.
// CHECK-LABEL: @unchanged
// CHECK-NOT: fusion.store
// CHECK: return
func.func @unchanged(%x: tensor<8xf32> {fusion.input = "x"}, %v: tensor<2xf32>)
    -> (tensor<8xf32>, tensor<8xf32> {fusion.writes = "x"}) {
  %0 = "fusion.update_slice"(%x, %v) {starts = [2], steps = [1]} : (tensor<8xf32>, tensor<2xf32>) -> tensor<8xf32>
  %1 = "fusion.neg"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}
