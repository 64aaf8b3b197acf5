// RUN: fusion-mlir opt %s --pass expand-convolutions | filecheck %s

// Between the two, the channels stay last.
// CHECK-LABEL: @dense(
// CHECK: fusion.window
// CHECK: fusion.matmul{{.*}} -> tensor<1x36x8xf32>
// CHECK-NOT: fusion.permute
// CHECK: fusion.tanh{{.*}} -> tensor<1x6x6x8xf32>
// CHECK-NEXT: fusion.window
// CHECK: fusion.matmul{{.*}} -> tensor<1x16x8xf32>
// CHECK: fusion.permute{{.*}} -> tensor<1x8x4x4xf32>
func.func @dense(%arg0: tensor<1x8x8x8xf32>, %arg1: tensor<8x8x3x3xf32>) -> tensor<1x8x4x4xf32> {
  %0 = "fusion.conv"(%arg0, %arg1) {channels_last = false, dilations = [1, 1], groups = 1 : i64, high = [0, 0], input_dilations = [1, 1], low = [0, 0], strides = [1, 1]} : (tensor<1x8x8x8xf32>, tensor<8x8x3x3xf32>) -> tensor<1x8x6x6xf32>
  %1 = "fusion.tanh"(%0) : (tensor<1x8x6x6xf32>) -> tensor<1x8x6x6xf32>
  %2 = "fusion.conv"(%1, %arg1) {channels_last = false, dilations = [1, 1], groups = 1 : i64, high = [0, 0], input_dilations = [1, 1], low = [0, 0], strides = [1, 1]} : (tensor<1x8x6x6xf32>, tensor<8x8x3x3xf32>) -> tensor<1x8x4x4xf32>
  return %2 : tensor<1x8x4x4xf32>
}

// CHECK-LABEL: @pointwise(
// CHECK-NOT: fusion.permute
// CHECK: fusion.matmul{{.*}} -> tensor<1x4x64xf32>
// CHECK-NOT: fusion.permute
func.func @pointwise(%arg0: tensor<1x8x8x8xf32>, %arg1: tensor<4x8x1x1xf32>) -> tensor<1x4x8x8xf32> {
  %0 = "fusion.conv"(%arg0, %arg1) {channels_last = false, dilations = [1, 1], groups = 1 : i64, high = [0, 0], input_dilations = [1, 1], low = [0, 0], strides = [1, 1]} : (tensor<1x8x8x8xf32>, tensor<4x8x1x1xf32>) -> tensor<1x4x8x8xf32>
  return %0 : tensor<1x4x8x8xf32>
}

// CHECK-LABEL: @depthwise(
// CHECK-NOT: fusion.matmul
// CHECK: fusion.reduce{{.*}}axes = [4, 5]
func.func @depthwise(%arg0: tensor<1x8x8x8xf32>, %arg1: tensor<8x1x3x3xf32>) -> tensor<1x8x6x6xf32> {
  %0 = "fusion.conv"(%arg0, %arg1) {channels_last = false, dilations = [1, 1], groups = 8 : i64, high = [0, 0], input_dilations = [1, 1], low = [0, 0], strides = [1, 1]} : (tensor<1x8x8x8xf32>, tensor<8x1x3x3xf32>) -> tensor<1x8x6x6xf32>
  return %0 : tensor<1x8x6x6xf32>
}
