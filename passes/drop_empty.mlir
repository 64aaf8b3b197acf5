// RUN: fusion-mlir opt %s --pass drop-empty | filecheck %s

// CHECK-LABEL: @empty_result(
// CHECK-NEXT: dense<0.000000e+00>
// CHECK-NEXT: fusion.reshape
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [0]}
// CHECK-NEXT: return %2
func.func @empty_result(%arg0: tensor<0xf32>) -> tensor<0xf32> {
  %0 = "fusion.exp"(%arg0) : (tensor<0xf32>) -> tensor<0xf32>
  return %0 : tensor<0xf32>
}

// CHECK-LABEL: @empty_product(
// CHECK-NEXT: dense<1>
// CHECK-NEXT: fusion.reshape
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [3, 1]}
// CHECK-NEXT: return %2
func.func @empty_product(%arg0: tensor<3x0xi32>) -> tensor<3x1xi32> {
  %0 = "fusion.reduce"(%arg0) {axes = [1], kind = "prod"} : (tensor<3x0xi32>) -> tensor<3x1xi32>
  return %0 : tensor<3x1xi32>
}

// CHECK-LABEL: @matmul_without_depth(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: fusion.reshape
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [2, 3]}
// CHECK-NEXT: return %2
func.func @matmul_without_depth(%arg0: tensor<2x0xi32>, %arg1: tensor<0x3xi32>) -> tensor<2x3xi32> {
  %0 = "fusion.matmul"(%arg0, %arg1) : (tensor<2x0xi32>, tensor<0x3xi32>) -> tensor<2x3xi32>
  return %0 : tensor<2x3xi32>
}

// CHECK-LABEL: @conv_without_channels(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: fusion.reshape
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [1, 2, 4]}
// CHECK-NEXT: return %2
func.func @conv_without_channels(%arg0: tensor<1x0x4xi32>, %arg1: tensor<2x0x1xi32>) -> tensor<1x2x4xi32> {
  %0 = "fusion.conv"(%arg0, %arg1) {channels_last = false, dilations = [1], groups = 1, high = [0], input_dilations = [1], low = [0], strides = [1]} : (tensor<1x0x4xi32>, tensor<2x0x1xi32>) -> tensor<1x2x4xi32>
  return %0 : tensor<1x2x4xi32>
}

// CHECK-LABEL: @gather_from_nothing(
// CHECK-NEXT: dense<0>
// CHECK-NEXT: fusion.reshape
// CHECK-NEXT: "fusion.broadcast"(%1) {shape = [2]}
// CHECK-NEXT: return %2
func.func @gather_from_nothing(%arg0: tensor<0xi32>, %arg1: tensor<2xi32>) -> tensor<2xi32> {
  %0 = "fusion.gather"(%arg0, %arg1) {axis = 0, checked = true} : (tensor<0xi32>, tensor<2xi32>) -> tensor<2xi32>
  return %0 : tensor<2xi32>
}

// CHECK-LABEL: @nothing_is_added(
// CHECK-NEXT: return %arg0
func.func @nothing_is_added(%arg0: tensor<8xf32>, %arg1: tensor<0xf32>, %arg2: tensor<0xi32>) -> tensor<8xf32> {
  %0 = "fusion.concat"(%arg1, %arg0) {axis = 0} : (tensor<0xf32>, tensor<8xf32>) -> tensor<8xf32>
  %1 = "fusion.update_slice"(%0, %arg1) {starts = [3], steps = [1]} : (tensor<8xf32>, tensor<0xf32>) -> tensor<8xf32>
  %2 = "fusion.scatter"(%1, %arg2, %arg1) {axis = 0, checked = true, kind = "sum"} : (tensor<8xf32>, tensor<0xi32>, tensor<0xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// CHECK-LABEL: @only_padding(
// CHECK-NEXT: "fusion.reshape"(%arg1)
// CHECK-NEXT: "fusion.broadcast"(%0) {shape = [2]}
// CHECK-NEXT: return %1
func.func @only_padding(%arg0: tensor<0xf32>, %arg1: tensor<f32>) -> tensor<2xf32> {
  %0 = "fusion.pad"(%arg0, %arg1) {high = [1], interior = [0], low = [1]} : (tensor<0xf32>, tensor<f32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// It may be 0 at run time, which the kernels handle.
// CHECK-LABEL: @symbolic_size_stays(
// CHECK-NEXT: "fusion.reduce"(%arg0)
func.func @symbolic_size_stays(%arg0: tensor<?xf32, ["n"]>) -> tensor<1xf32> {
  %0 = "fusion.reduce"(%arg0) {axes = [0], kind = "sum"} : (tensor<?xf32, ["n"]>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}
