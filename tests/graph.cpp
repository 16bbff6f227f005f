// Records what is submitted to a queue in a SYCL graph, as torch.xpu.graph does. test_xpu_path.py builds it.
#include <sycl/sycl.hpp>

using Graph = sycl::ext::oneapi::experimental::command_graph<>;

// Returns null if the runtime has no graphs on this device.
extern "C" Graph* begin(sycl::queue* queue) try {
  auto* graph = new Graph(queue->get_context(), queue->get_device());
  graph->begin_recording(*queue);
  return graph;
} catch (const sycl::exception&) {
  return nullptr;
}

extern "C" void replay(Graph* graph, sycl::queue* queue) {
  graph->end_recording();
  queue->ext_oneapi_graph(graph->finalize()).wait();
  delete graph;
}
