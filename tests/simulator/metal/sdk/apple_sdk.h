// Stands in for all the system headers that metal-cpp includes. objc.cc implements the functions.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

struct objc_object {
  void* isa;
};
using SEL = const struct objc_selector*;

using CFTimeInterval = double;
using IOSurfaceRef = struct IOSurface*;
using dispatch_data_t = struct dispatch_data*;
using dispatch_queue_t = struct dispatch_queue*;
using kern_return_t = int;
using task_id_token_t = unsigned;

extern "C" {
SEL sel_registerName(const char* name);
void* objc_lookUpClass(const char* name);
void* objc_getProtocol(const char* name);
// metal-cpp casts these to each method's own type.
void* objc_msgSend(void* self, SEL selector, ...);
double objc_msgSend_fpret(void* self, SEL selector);
void objc_msgSend_stret();
}
