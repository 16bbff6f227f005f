// Records calls of entry points, to replay them all at once. xpu_ops/runtime/recording.py is its face.
#pragma once
#include "call.hpp"  // first, for Python.h
//
#include <unistd.h>

class Recorder {
 public:
  explicit Recorder(const Device& device)
      : device_(device), fault_(fault_for(device, own_fault_)), sequence_(device.launcher->new_sequence()) {}

  ~Recorder() {
    if (getpid() != process_) sequence_.release();  // a forked child must not call the driver
  }

  // Records a call in place of call `number`, or after the last. If it throws, the recording is as it was.
  void record(size_t number, const Entry& entry, const Arguments& arguments) {
    const Turn turn(is_busy_);
    if (number > calls_.size()) throw std::logic_error("there is no such call");
    const Recorded none{launches(), 0, {}};
    const Recorded& old = number < calls_.size() ? calls_[number] : none;
    Recorded call{old.first, 0, {}};
    {
      WithoutGil released;  // building a kernel takes a while
      Collector collector(*this, arguments, largest_, call.scratch, released);
      entry.call(collector, arguments.values);
      call.count = collector.launches.size();
      sequence_->splice(old.first, old.count, std::move(collector.launches));
    }
    if (call.count != old.count) {
      for (size_t later = number + 1; later < calls_.size(); ++later) calls_[later].first += call.count - old.count;
    }
    largest_.resize(std::max(largest_.size(), call.scratch.size()));
    for (size_t i = 0; i < call.scratch.size(); ++i) largest_[i] = another(call.scratch[i]);
    (number < calls_.size() ? calls_[number] : calls_.emplace_back()) = std::move(call);
  }

  void replay(void* stream, bool as_graph) {
    const Turn turn(is_busy_);
    run_kernels(device_, stream, *fault_, [&](WithoutGil&) { sequence_->replay(stream, as_graph); });
  }

  size_t launches() const { return calls_.empty() ? 0 : calls_.back().first + calls_.back().count; }

  // A list of the tensors that it owns.
  Object scratch() const {
    Object list = own(PyList_New(0));
    for (const Recorded& call : calls_) {
      for (const Scratch& each : call.scratch) {
        if (PyList_Append(list.get(), each.tensor.get())) throw PythonError{};
      }
    }
    return list;
  }

 private:
  struct Recorded {
    size_t first, count;  // of its launches
    std::vector<Scratch> scratch;
  };

  static Scratch another(const Scratch& scratch) {
    return {Object(Py_NewRef(scratch.tensor.get())), scratch.data, scratch.bytes};
  }

  // Made and ended under the GIL.
  struct Turn {
    bool& is_busy;

    explicit Turn(bool& flag) : is_busy(flag) {
      if (std::exchange(is_busy, true))
        throw std::logic_error("expected one thread at a time to use a recording, got two");
    }
    ~Turn() { is_busy = false; }
  };

  // The queue of a call that is being recorded.
  class Collector final : public Queue {
   public:
    std::vector<Launch> launches;

    Collector(const Recorder& recorder, const Arguments& arguments, const std::vector<Scratch>& old,
              std::vector<Scratch>& scratch, WithoutGil& released)
        : Queue(recorder.device_, recorder.fault_),
          arguments_(arguments),
          old_(old),
          scratch_(scratch),
          released_(released) {}

    void start(const char* kernel, Grid grid, const Argument* arguments, int count) override {
      launches.emplace_back(kernel, grid, arguments, count);
    }
    void prepare(void*, int64_t) const override {}

   private:
    // Takes another call's scratch where that is large enough: calls and replays run one after another.
    void* allocate(int64_t bytes) override {
      const Scratch* const old = scratch_.size() < old_.size() ? &old_[scratch_.size()] : nullptr;
      return released_.with_gil([&] {
        if (!old || old->bytes < bytes) return scratch_.emplace_back(arguments_.allocate(bytes)).data;
        return scratch_.emplace_back(another(*old)).data;
      });
    }

    const Arguments& arguments_;
    const std::vector<Scratch>& old_;
    std::vector<Scratch>& scratch_;
    WithoutGil& released_;
  };

  const Device& device_;
  Fault own_fault_{};
  Fault* const fault_;
  std::vector<Recorded> calls_;
  std::vector<Scratch> largest_;  // of the calls' first scratch, their second, and so on
  std::unique_ptr<Sequence> sequence_;
  const pid_t process_ = getpid();
  bool is_busy_ = false;
};
