// The one way in which the kernels use several threads.
#pragma once

#include <cstdint>
#include <functional>

// Splits [0, count) into even runs, and calls body(first, end) for each run on a thread of its own.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& body);
