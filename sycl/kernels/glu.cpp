// Gated linear unit: y = activation(gate) * up, rounded once. The backward gives both gradients in one pass.
#include "../common/decay.hpp"
#include "../common/tiles.hpp"

constexpr int kColumns = 2;

// Every activation is x * gate(x), for a gate that rises from 0 to 1.
struct Gate {
  float value, slope;
};

// sigmoid(u), and its slope when u has the slope `du`.
template <class T, int Width> Gate logistic(float u, float du) {
  const float small = decay<T, Width>(-sycl::fabs(u)), large = 1 / (1 + small);
  const float slope = small * large * large;
  return {u < 0 ? small * large : large, slope == 0 ? 0 : slope * du};  // du can overflow where the slope is 0
}

struct Silu {
  template <class T, int Width> static Gate at(float x) { return logistic<T, Width>(x, 1); }
};

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) t P(t), with t = 1 / (1 + 0.3875 |x|). P is a minimax
// fit, right to 1.1e-7 in fp32. On Intel GPUs sycl::erf would gather from a table in memory.
struct Gelu {
  template <class T, int Width> static Gate at(float x) {
    constexpr float kInverseRoot2Pi = 0.39894228f;
    const float t = 1 / sycl::fma(sycl::fabs(x), 0.3875f, 1.0f), bell = decay<T, Width>(-0.5f * x * x);
    const float tail = bell * t *
                       horner(t, -0.0307481904f, 0.16931358f, -0.342912257f, 0.251016825f, -0.0058563659f, 0.152483076f,
                              0.15198192f, 0.154721424f);
    return {x < 0 ? tail : 1 - tail, kInverseRoot2Pi * bell};
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
struct GeluTanh {
  template <class T, int Width> static Gate at(float x) {
    constexpr float kLinear = 1.5957691f, kCubic = kLinear * 0.044715f;
    return logistic<T, Width>(x * sycl::fma(x * x, kCubic, kLinear), sycl::fma(x * x, 3 * kCubic, kLinear));
  }
};

struct GluShape {
  Tiles<kColumns> tiles;
  Strides gate, up, grad;
};

template <class T, class Activation, int Width> struct Glu {
  static void run(Item item, const T* gate, const T* up, T* y, GluShape shape) {
    const auto line = shape.tiles.line(item);
    if (line.row >= shape.tiles.rows) return;
    gate += shape.gate.offset(line.row);
    up += shape.up.offset(line.row);
    line.template walk<Width == 1>([&](const Cell& cell) {
      Pack<T, Width> x[kColumns], u[kColumns];
      load_cell(x, gate, cell);
      load_cell(u, up, cell);
      store_cell<kColumns, Width>(y + cell.row_start(Width), cell, [&](int c, int i) {
        return x[c][i] * Activation::template at<T, Width>(x[c][i]).value * u[c][i];
      });
    });
  }
};

template <class T, class Activation, int Width> struct GluBackward {
  static void run(Item item, const T* grad, const T* gate, const T* up, T* gate_grad, T* up_grad, GluShape shape) {
    const auto line = shape.tiles.line(item);
    if (line.row >= shape.tiles.rows) return;
    grad += shape.grad.offset(line.row);
    gate += shape.gate.offset(line.row);
    up += shape.up.offset(line.row);
    line.template walk<Width == 1>([&](const Cell& cell) {
      Pack<T, Width> g[kColumns], x[kColumns], u[kColumns];
      load_cell(g, grad, cell);
      load_cell(x, gate, cell);
      load_cell(u, up, cell);
      cell.each<kColumns>([&](int c) {
        Gate at[Width];
        unrolled<Width>([&](int i) { at[i] = Activation::template at<T, Width>(x[c][i]); });
        const int64_t offset = cell.row_start(Width) + cell.column(c) * Width;
        Pack<T, Width>::of([&](int i) {
          return g[c][i] * u[c][i] * sycl::fma(x[c][i], at[i].slope, at[i].value);
        }).store(gate_grad + offset);
        Pack<T, Width>::of([&](int i) { return g[c][i] * (x[c][i] * at[i].value); }).store(up_grad + offset);
      });
    });
  }
};

// Calls `body(type, activation, width, shape)`. `grad` may be None.
template <class Body>
void with_glu(Queue& queue, const Tensor& grad, const Tensor& gate, const Tensor& up, std::string_view name,
              Body body) {
  with_float(gate.dtype, [&](auto type) {
    with_width<TYPE_OF(type)>(queue, gate.size(-1), {&grad, &gate, &up}, [&](auto width) {
      GluShape shape{};
      shape.tiles = Tiles<kColumns>::of(queue, gate.rows(), checked_count(gate.size(-1), "elements in a row") / width);
      shape.gate = Strides::of_rows(gate);
      shape.up = Strides::of_rows(up);
      shape.grad = Strides::of_rows(grad);
      if (name == "silu") return body(type, Tag<Silu>{}, width, shape);
      if (name == "gelu") return body(type, Tag<Gelu>{}, width, shape);
      if (name == "gelu_tanh") return body(type, Tag<GeluTanh>{}, width, shape);
      throw std::invalid_argument("there is no kernel for the activation " + std::string(name));
    });
  });
}

void glu(Queue& queue, const Tensor& gate, const Tensor& up, const Output& y, std::string_view name) {
  with_glu(queue, Tensor{}, gate, up, name, [&](auto type, auto activation, auto width, const GluShape& shape) {
    using T = TYPE_OF(type);
    launch<Glu<T, TYPE_OF(activation), VALUE_OF(width)>>(queue, shape.tiles.grid(), gate.as<const T>(),
                                                         up.as<const T>(), y.as<T>(), shape);
  });
}
XPU_OPS_EXPORT(glu);

void glu_backward(Queue& queue, const Tensor& grad, const Tensor& gate, const Tensor& up, const Output& gate_grad,
                  const Output& up_grad, std::string_view name) {
  with_glu(queue, grad, gate, up, name, [&](auto type, auto activation, auto width, const GluShape& shape) {
    using T = TYPE_OF(type);
    launch<GluBackward<T, TYPE_OF(activation), VALUE_OF(width)>>(queue, shape.tiles.grid(), grad.as<const T>(),
                                                                 gate.as<const T>(), up.as<const T>(),
                                                                 gate_grad.as<T>(), up_grad.as<T>(), shape);
  });
}
XPU_OPS_EXPORT(glu_backward);
