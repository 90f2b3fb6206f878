// The gradients of a linear layer's weight and bias. Both sum over tokens, and oneDNN would first transpose an operand.
#include "small_product.h"
#include "threads.h"

namespace {

constexpr int TOKENS = 128, OUTPUTS = 48, INPUTS = 384;  // taken at a time: dy stays in the first cache, x in the second
constexpr int STRIP = 2 * LANES, TALL = LANES == 16 ? 12 : 6;

// dweight (outputs, inputs) = dy' x, and dbias = the sum of dy's rows. Mirrors _Problem in weight_gradient.py.
struct Problem {
  int64_t tokens, outputs, inputs;  // the last two are multiples of 16
  const float *dy, *x;
  float *dweight, *dbias;
};

struct Worker {
  const Problem& p;
  Buffer dy{TOKENS * OUTPUTS}, x{TOKENS * INPUTS};  // x is in strips of (TOKENS, STRIP)
  int64_t token = 0, input = 0;
  int depth = 0, width = 0;

  void read_x(int64_t first_token, int64_t first_input) {
    token = first_token, depth = std::min<int64_t>(TOKENS, p.tokens - token);
    input = first_input, width = std::min<int64_t>(INPUTS, p.inputs - input);
    float* to = x;
    for (int k = 0; k < depth; k++) {
      const float* row = p.x + (token + k) * p.inputs + input;
      for (int j = 0; j < width; j += LANES) store(to + j / STRIP * STRIP * TOKENS + k * STRIP + j % STRIP, load(row + j));
    }
  }

  void add(int64_t output) {
    const int rows = std::min<int64_t>(OUTPUTS, p.outputs - output);
    const float* from = p.dy + token * p.outputs + output;
    float* to = dy;
    for (int k = 0; k < depth; k++)
      for (int r = 0; r < rows; r += LANES) store(to + k * OUTPUTS + r, load(from + k * p.outputs + r));
    for (int r = 0; r < rows && !input; r += LANES) {
      Vec sum{};
      for (int k = 0; k < depth; k++) sum += load(to + k * OUTPUTS + r);
      store(p.dbias + output + r, token ? load(p.dbias + output + r) + sum : sum);
    }
    for (int j = 0; j < width; j += STRIP) {
      float* out = p.dweight + output * p.inputs + input + j;
      const int wide = std::min(STRIP, width - j);
      const Product part{out, int(p.inputs), rows, wide, dy, OUTPUTS, x + j * TOKENS, STRIP, depth, nullptr, token > 0};
      if (rows == OUTPUTS && wide == STRIP) multiply_tiles<1, TALL, 2>(part, 0, rows, 0);
      else multiply<1>(part);
    }
  }
};

int64_t blocks(int64_t count, int size) { return (count + size - 1) / size; }

}  // namespace

// How many threads the work can occupy.
extern "C" int weight_gradient_tasks(int outputs, int inputs) { return blocks(outputs, OUTPUTS) * blocks(inputs, INPUTS); }

// Each sum belongs to one task, so the result does not depend on the number of threads.
extern "C" void weight_gradient(const Problem* p, int threads) {
  const int64_t down = blocks(p->outputs, OUTPUTS);
  parallel_for(weight_gradient_tasks(p->outputs, p->inputs), threads, [=](int64_t first, int64_t end) {
    Worker worker{*p};
    for (int64_t token = 0; token < p->tokens; token += TOKENS)
      for (int64_t task = first; task < end; task++) {
        if (task == first || task % down == 0) worker.read_x(token, task / down * INPUTS);
        worker.add(task % down * OUTPUTS);
      }
  });
}
