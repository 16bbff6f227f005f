// Records what is submitted to a queue in a SYCL graph, as torch.xpu.graph does. test_xpu_path.py builds it.
#include <sycl/sycl.hpp>

using Graph = sycl::ext::oneapi::experimental::command_graph<>;

extern "C" Graph* begin(sycl::queue* queue) {
  auto* graph = new Graph(queue->get_context(), queue->get_device());
  graph->begin_recording(*queue);
  return graph;
}

extern "C" void replay(Graph* graph, sycl::queue* queue) {
  graph->end_recording();
  queue->ext_oneapi_graph(graph->finalize()).wait();
  delete graph;
}
