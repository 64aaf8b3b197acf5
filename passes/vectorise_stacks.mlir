// RUN: fusion-mlir opt %s --pass vectorise-stacks --target cpu-avx2 | filecheck %s
// RUN: fusion-mlir opt %s --pass vectorise-stacks --target cuda | filecheck %s --check-prefix GPU

// A CPU takes two vectors of entries at a time, and a GPU all of them. The entry is the last axis.
// CHECK-LABEL: func.func @main
// CHECK: "fusion_cf.for"{{.*}}count = 80 :{{.*}}parallel = true
// CHECK: "fusion.scan"{{.*}}axis = 0 {{.*}} -> tensor<3x8xf64>
// GPU-LABEL: func.func @main
// GPU-NOT: "fusion_cf.for"
// GPU: "fusion.scan"{{.*}}axis = 0 {{.*}} -> tensor<3x640xf64>
func.func @main(%out: tensor<640x3xf64>, %x: tensor<640x3xf64>) -> tensor<640x3xf64> {
  %0 = "fusion_cf.for"(%out, %x) {count = 640, function = "running", index = "i", regions = [@step]} : (tensor<640x3xf64>, tensor<640x3xf64>) -> tensor<640x3xf64>
  return %0 : tensor<640x3xf64>
}
func.func private @step(%out: tensor<640x3xf64>, %x: tensor<640x3xf64>) -> (tensor<640x3xf64> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">, 0], shape = [1, 3], steps = [1, 1]} : (tensor<640x3xf64>) -> tensor<1x3xf64>
  %1 = "fusion.reshape"(%0) {shape = [3]} : (tensor<1x3xf64>) -> tensor<3xf64>
  %2 = "fusion.scan"(%1) {axis = 0, kind = "sum"} : (tensor<3xf64>) -> tensor<3xf64>
  %3 = "fusion.reshape"(%2) {shape = [1, 3]} : (tensor<3xf64>) -> tensor<1x3xf64>
  %4 = "fusion.update_slice"(%out, %3) {starts = [#fusion.expr<"i">, 0], steps = [1, 1]} : (tensor<640x3xf64>, tensor<1x3xf64>) -> tensor<640x3xf64>
  return %4 : tensor<640x3xf64>
}
