// RUN: fusion-mlir opt %s --pass unroll-loops | filecheck %s

// A step that cannot work in place is paired with the next, and the odd one follows the loop.
// CHECK-LABEL: func.func @large
// CHECK: "fusion_cf.for"{{.*}}count = 4 :
// CHECK-NEXT: "fusion.slice"{{.*}}steps = [-1]
func.func @large(%x: tensor<512xf32>) -> tensor<512xf32> {
  %0 = "fusion_cf.for"(%x) {count = 9, index = "i", regions = [@reverse]} : (tensor<512xf32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}
func.func private @reverse(%x: tensor<512xf32>) -> (tensor<512xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [511], shape = [512], steps = [-1]} : (tensor<512xf32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}

// A step that writes one element needs no copy.
// CHECK-LABEL: func.func @small
// CHECK: "fusion_cf.for"{{.*}}count = 7 :
func.func @small(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "fusion_cf.for"(%x) {count = 7, index = "i", regions = [@next]} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
func.func private @next(%x: tensor<8xf32>) -> (tensor<8xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">], shape = [1], steps = [1]} : (tensor<8xf32>) -> tensor<1xf32>
  %1 = "fusion.exp"(%0) : (tensor<1xf32>) -> tensor<1xf32>
  %2 = "fusion.update_slice"(%x, %1) {starts = [#fusion.expr<"i + 1">], steps = [1]} : (tensor<8xf32>, tensor<1xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// Nor does one that updates a shrinking part in place.
// CHECK-LABEL: func.func @shrinking
// CHECK: "fusion_cf.for"{{.*}}count = 11 :
func.func @shrinking(%x: tensor<512xf32>) -> tensor<512xf32> {
  %0 = "fusion_cf.for"(%x) {count = 11, index = "i", regions = [@rest]} : (tensor<512xf32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}
func.func private @rest(%x: tensor<512xf32>) -> (tensor<512xf32> {fusion.writes = "in0"}) {
  %0 = "fusion.slice"(%x) {starts = [#fusion.expr<"i">], shape = [#fusion.expr<"-i + 512">], steps = [1]} : (tensor<512xf32>) -> tensor<?xf32, ["-i + 512"]>
  %1 = "fusion.exp"(%0) : (tensor<?xf32, ["-i + 512"]>) -> tensor<?xf32, ["-i + 512"]>
  %2 = "fusion.update_slice"(%x, %1) {starts = [#fusion.expr<"i">], steps = [1]} : (tensor<512xf32>, tensor<?xf32, ["-i + 512"]>) -> tensor<512xf32>
  return %2 : tensor<512xf32>
}
