// Gated linear unit: y = activation(gate) * up, rounded once. The backward gives both gradients in one pass.
#include "../common/pack.hpp"
#include "../common/tiles.hpp"

constexpr int kColumns = 2;

// Every activation is x * gate(x), for a gate that rises from 0 to 1.
struct Gate {
  float value, slope;
};

// sigmoid(u), and its slope when u has the slope `du`.
inline Gate logistic(float u, float du) {
  const float small = sycl::exp(-sycl::fabs(u)), large = 1 / (1 + small);
  const float slope = small * large * large;
  return {u < 0 ? small * large : large, slope == 0 ? 0 : slope * du};  // du can overflow where the slope is 0
}

struct Silu {
  static Gate at(float x) { return logistic(x, 1); }
};

struct Gelu {
  static Gate at(float x) {
    constexpr float kInverseRoot2 = 0.70710678f, kInverseRoot2Pi = 0.39894228f;
    return {0.5f + 0.5f * sycl::erf(x * kInverseRoot2), kInverseRoot2Pi * sycl::exp(-0.5f * x * x)};
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
struct GeluTanh {
  static Gate at(float x) {
    constexpr float kLinear = 1.5957691f, kCubic = kLinear * 0.044715f;
    return logistic(x * sycl::fma(x * x, kCubic, kLinear), sycl::fma(x * x, 3 * kCubic, kLinear));
  }
};

struct GluShape {
  Tiles<kColumns> tiles;
  Strides gate, up, grad;
};

template <class T, class Activation, int Width> struct Glu {
  static void run(Item item, const T* gate, const T* up, T* y, GluShape shape) {
    const Cell cell = shape.tiles.cell(item);
    if (cell.row >= shape.tiles.rows) return;
    Pack<T, Width> x[kColumns], u[kColumns];
    load_cell(x, gate + shape.gate.offset(cell.row), cell);
    load_cell(u, up + shape.up.offset(cell.row), cell);
    store_cell<kColumns, Width>(y + cell.row_start(Width), cell,
                                [&](int c, int i) { return x[c][i] * Activation::at(x[c][i]).value * u[c][i]; });
  }
};

template <class T, class Activation, int Width> struct GluBackward {
  static void run(Item item, const T* grad, const T* gate, const T* up, T* gate_grad, T* up_grad, GluShape shape) {
    const Cell cell = shape.tiles.cell(item);
    if (cell.row >= shape.tiles.rows) return;
    Pack<T, Width> g[kColumns], x[kColumns], u[kColumns];
    load_cell(g, grad + shape.grad.offset(cell.row), cell);
    load_cell(x, gate + shape.gate.offset(cell.row), cell);
    load_cell(u, up + shape.up.offset(cell.row), cell);
    cell.each<kColumns>([&](int c) {
      Pack<T, Width> dx{}, du{};
      unrolled<Width>([&](int i) {
        const Gate at = Activation::at(x[c][i]);
        dx.set(i, g[c][i] * u[c][i] * sycl::fma(x[c][i], at.slope, at.value));
        du.set(i, g[c][i] * (x[c][i] * at.value));
      });
      dx.store(gate_grad + cell.row_start(Width) + cell.column(c) * Width);
      du.store(up_grad + cell.row_start(Width) + cell.column(c) * Width);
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

void glu(Queue& queue, const Tensor& gate, const Tensor& up, const Tensor& y, std::string_view name) {
  with_glu(queue, Tensor{}, gate, up, name, [&](auto type, auto activation, auto width, const GluShape& shape) {
    using T = TYPE_OF(type);
    launch<Glu<T, TYPE_OF(activation), VALUE_OF(width)>>(queue, shape.tiles.grid(), gate.as<const T>(),
                                                         up.as<const T>(), y.as<T>(), shape);
  });
}
XPU_OPS_EXPORT(glu);

void glu_backward(Queue& queue, const Tensor& grad, const Tensor& gate, const Tensor& up, const Tensor& gate_grad,
                  const Tensor& up_grad, std::string_view name) {
  with_glu(queue, grad, gate, up, name, [&](auto type, auto activation, auto width, const GluShape& shape) {
    using T = TYPE_OF(type);
    launch<GluBackward<T, TYPE_OF(activation), VALUE_OF(width)>>(queue, shape.tiles.grid(), grad.as<const T>(),
                                                                 gate.as<const T>(), up.as<const T>(),
                                                                 gate_grad.as<T>(), up_grad.as<T>(), shape);
  });
}
XPU_OPS_EXPORT(glu_backward);
