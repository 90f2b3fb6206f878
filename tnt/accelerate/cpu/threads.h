// The one way in which the kernels use several threads.
#pragma once

#include <cstdint>
#include <functional>

using Body = std::function<void(int64_t, int64_t)>;

// Splits [0, count) into even runs, and calls body(first, end) for each run on a thread of its own.
void parallel_for(int64_t count, int threads, const Body& body);

// The same, but a run goes in pieces of about `grain` or more, and a thread that is done helps with the others' runs.
// Cores differ in speed when they are of two kinds, or shared with other work.
void balanced_for(int64_t count, int64_t grain, int threads, const Body& body);
