// Capturing one stream into a graph, and launching that.
#include <utility>

#include "machine.hpp"

namespace {

Graph* graph_of(void* handle) { return static_cast<Graph*>(handle); }

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ENTER;
  static unsigned long long count = 0;
  machine().stream(stream)->capture = new Graph{mode, std::this_thread::get_id(), ++count};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  ENTER;
  Graph* graph = std::exchange(machine().stream(stream)->capture, nullptr);
  *handle = nullptr;
  if (!graph) return result(cudaErrorIllegalState);
  if (graph->spoiled) return result(cudaErrorStreamCaptureInvalidated);
  *handle = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* handle,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  LOCKED;
  Graph* graph = stream ? machine().stream(stream)->capture : nullptr;
  *status = cudaStreamCaptureStatusNone;
  if (!graph) return cudaSuccess;
  *status = graph->spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = graph->id;
  if (handle) *handle = reinterpret_cast<cudaGraph_t>(graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph_of(graph)->jobs.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(*graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(runnable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  ENTER;
  for (auto& job : graph_of(runnable)->jobs) machine().enqueue(machine().stream(stream), job);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  delete graph_of(runnable);
  return cudaSuccess;
}

}  // extern "C"
