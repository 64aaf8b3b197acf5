// RUN: fusion-mlir opt %s --pass multiply-integers --target cpu-avx512vnni | filecheck %s

// The bytes are multiplied as they are. The zero point times the sums of the columns is subtracted
// afterwards, and the scale comes last.
// CHECK-LABEL: @main(
// CHECK: fusion.matmul{{.*}} -> tensor<4x16xi32>
// CHECK: fusion.reduce{{.*}} -> tensor<1x16xi32>
// CHECK: fusion.sub
// CHECK: fusion.cast{{.*}} -> tensor<4x16xf32>
// CHECK: fusion.mul
// CHECK-NEXT: return
func.func @main(%a: tensor<4x8xui8>, %zero: tensor<1x1xui8>, %b: tensor<8x16xi8>, %scale: tensor<1x16xf32>) -> tensor<4x16xf32> {
  %0 = "fusion.cast"(%a) {dtype = f32} : (tensor<4x8xui8>) -> tensor<4x8xf32>
  %1 = "fusion.cast"(%zero) {dtype = f32} : (tensor<1x1xui8>) -> tensor<1x1xf32>
  %2 = "fusion.broadcast"(%1) {shape = [4, 8]} : (tensor<1x1xf32>) -> tensor<4x8xf32>
  %3 = "fusion.sub"(%0, %2) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  %4 = "fusion.cast"(%b) {dtype = f32} : (tensor<8x16xi8>) -> tensor<8x16xf32>
  %5 = "fusion.broadcast"(%scale) {shape = [8, 16]} : (tensor<1x16xf32>) -> tensor<8x16xf32>
  %6 = "fusion.mul"(%4, %5) : (tensor<8x16xf32>, tensor<8x16xf32>) -> tensor<8x16xf32>
  %7 = "fusion.matmul"(%3, %6) : (tensor<4x8xf32>, tensor<8x16xf32>) -> tensor<4x16xf32>
  return %7 : tensor<4x16xf32>
}

// AVX2 multiplies pairs of int16, so the left factor must keep that dtype through `simplify`.
// RUN: fusion-mlir opt %s --pass multiply-integers --pass simplify --target cpu-avx2 | filecheck %s --check-prefix PAIRS
// PAIRS: %[[LEFT:.*]] = "fusion.cast"{{.*}} (tensor<4x8xi16>) -> tensor<4x8xi32>
// PAIRS: "fusion.matmul"(%[[LEFT]],
