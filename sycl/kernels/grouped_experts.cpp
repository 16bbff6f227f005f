// The experts of many tokens, on matrix units. The tokens are sorted by expert, so each expert is read once. That takes
// four launches on the way up and three on the way down: the router's choice, the two of the matmul, and the ending.
#include "../experts/call.hpp"
#include "../units/calls.hpp"

namespace experts {

// A work-group is one sub-group, and takes a token.
template <class T> struct Route {
  static void run(Item item, const uint8_t* logits, const T* scales, int32_t* indices, float* weights,
                  RouterShape shape) {
    auto& keys = *sycl::ext::oneapi::group_local_memory_for_overwrite<Keys>(item.get_group());
    const int32_t token = group_number(item), first = token * shape.chosen;
    Ranking<T, kPackBytes / sizeof(T)>(item, logits, token, shape, keys)
        .write(scales, indices + first, weights + first);
  }
};

// From the products to y. A work-item takes one output.
template <class T> struct Ending {
  static constexpr int kLanes = 128;

  static void run(Item item, const float* products, const T* x, const T* residual, const T* shared_gate, T* y,
                  const int32_t* indices, const float* weights, const T* bias, const T* bias0, const T* bias1,
                  Shape shape, Layout layout) {
    const auto biased = [](const T* own) { return Matrix<T>{nullptr, nullptr, nullptr, own}; };
    const Operands<T> operands{
        x, nullptr, residual, shared_gate, y, indices, weights, biased(bias), {biased(bias0), biased(bias1)}, nullptr};
    const Job<T, kPackBytes / sizeof(T)> job(item, operands, shape, layout);
    const int32_t number = item.get_local_id(1), output = job.first_output + number;
    if (output >= layout.outputs) return;
    const T early = job.residual(number);
    const bool halves[2] = {false, bool(shape.is_gated)};
    float totals[2] = {};
#pragma unroll 4
    for (int32_t i = 0; i < layout.summed_slots; ++i) {
      const Slot slot = job.slot(i);
      const float* const row = products + (int64_t(job.y_row) * layout.summed_slots + i) * layout.rows;
      unrolled<2>([&](int half) {
        const float product =
            row[slot.is_shared ? output + halves[half] * layout.outputs : job.own_row(slot, halves[half], output)];
        totals[half] += slot.exists ? slot.factor * product : 0.0f;
      });
    }
    job.finish(output, halves, totals, early);
  }
};

bool start_grouped(Queue& queue, const Call& call) {
  Layout layout = call.layout;
  matmul::Call product{call.x, call.gain, {}, {}, {call.stack.weights, call.shared[0], call.shared[1]}, call.shape, {}};
  product.shape.outputs[0] = layout.outputs;
  const units::Routes routes{call.choice.indices.as<const int32_t>(),
                             int32_t(call.choice.indices.size(-2)),
                             layout.chosen,
                             layout.summed_slots * int32_t(layout.y_slots.value),
                             layout.experts,
                             bool(layout.is_down),
                             call.stack.is_transposed};
  const bool is_mixed = routes.is_transposed && call.shared[0].weight;
  // With fewer choices than experts, few tokens share one, and on an H100 the further launches cost more than that
  // saves.
  const bool are_few = routes.tokens * routes.chosen < routes.experts;
  if (are_few || is_mixed || layout.experts > units::kMaxExperts || !units::suit(queue.device, product)) return false;

  with_type<BF16, F16>(call.x.dtype, [&](auto type) {
    using T = TYPE_OF(type);
    if (const Router& router = call.router; router.logits) {
      launch<Route<T>>(queue, {uint32_t(routes.tokens), 1, queue.device.sub_group}, router.logits.as<const uint8_t>(),
                       router.scales.as<const T>(), call.choice.indices.as<int32_t>(), call.choice.weights.as<float>(),
                       call.router_shape());
    }
    float* const products = queue.scratch<float>(int64_t(routes.tokens) * routes.slots * layout.rows);
    units::multiply(queue, product, routes, products);

    Shape shape = call.shape;
    shape.half_rows = Ending<T>::kLanes / (shape.is_gated ? 1 : 2);
    layout.first_group = 0, layout.blocks = Divisor::of(ceil_div(layout.outputs, Ending<T>::kLanes));
    const uint32_t groups = checked_count(call.y.rows() * layout.blocks.value, "work-groups");
    launch<Ending<T>>(queue, {groups, 1, Ending<T>::kLanes}, products, call.x.as<const T>(),
                      call.residual.as<const T>(), call.shared_gate.as<const T>(), call.y.as<T>(), routes.indices,
                      call.choice.weights.as<const float>(), call.stack.weights.bias.as<const T>(),
                      call.shared[0].bias.as<const T>(), call.shared[1].bias.as<const T>(), shape, layout);
  });
  return true;
}

}  // namespace experts
