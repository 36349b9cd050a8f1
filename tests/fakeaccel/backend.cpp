// A two-device accelerator backed by malloc, for tests on machines with no GPU.
// Pinned memory comes from torch's own CachingHostAllocatorImpl template.
// Streams are lazy queues: a copy runs only when something waits for it, so a
// missing wait gives wrong data every time instead of now and then.
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/library.h>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace {
using c10::Device, c10::DeviceIndex, c10::Stream;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Mark {
  int64_t stream = 0;
  size_t pos = 0;
};  // an event
struct Queue {
  int device;
  size_t done = 0;
  std::deque<std::function<void()>> todo;
};
struct Block {
  void* ptr;
  size_t size;
  int64_t stream;
  std::vector<int64_t> users;
  std::vector<Mark> marks;
};
struct State {
  std::recursive_mutex mu;
  std::deque<Queue> queues{{0}, {1}};  // ids 0 and 1 are the default streams
  std::map<const char*, size_t> pinned;
  std::vector<Block*> free_blocks;
  std::string log;
};
State& g = *new State;  // leaked: tensors can outlive static destructors
thread_local DeviceIndex cur_device = 0;
thread_local int64_t cur_stream[kDevices] = {0, 1};

void note(const char* what, size_t bytes, int flag = 0) {
  char name[32] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  Lock l(g.mu);
  g.log += c10::str(what, "\t", int(cur_device), "\t", cur_stream[cur_device], "\t", bytes, "\t",
                    flag, "\t", name, "\n");
}
Mark mark(int64_t s) {
  Lock l(g.mu);
  return {s, g.queues[s].done + g.queues[s].todo.size()};
}
bool reached(Mark m) {
  Lock l(g.mu);
  return g.queues[m.stream].done >= m.pos;
}
void enqueue(int64_t s, std::function<void()> f) {
  Lock l(g.mu);
  g.queues[s].todo.push_back(std::move(f));
}
void run_to(Mark m) {
  Lock l(g.mu);
  for (auto& q = g.queues[m.stream]; q.done < m.pos; q.done++) {
    q.todo.front()();
    q.todo.pop_front();
  }
}
DeviceIndex index_of(Device d) {
  TORCH_CHECK(d.index() < kDevices, "fake: invalid device ordinal ", int(d.index()));
  return d.has_index() ? d.index() : cur_device;
}
Stream make_stream(DeviceIndex d, int64_t id) {
  return Stream(Stream::UNSAFE, Device(kType, d), id);
}
void* poisoned(size_t n) {
  return std::memset(std::aligned_alloc(64, (n + 63) / 64 * 64), 0xFF, n);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, cur_device}; }
  // On CUDA 12+ setDevice creates a context; uncheckedSetDevice does not. So log the former.
  void setDevice(Device d) const override {
    cur_device = index_of(d);
    note("set_device", 0);
  }
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) cur_device = d.index();
  }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  Stream getStream(Device d) const override {
    return make_stream(index_of(d), cur_stream[index_of(d)]);
  }
  Stream getDefaultStream(Device d) const override { return make_stream(index_of(d), index_of(d)); }
  Stream getNewStream(Device d, int) const override {
    Lock l(g.mu);
    g.queues.push_back({index_of(d)});
    return make_stream(index_of(d), g.queues.size() - 1);
  }
  Stream exchangeStream(Stream s) const override {
    return make_stream(s.device_index(), std::exchange(cur_stream[s.device_index()], s.id()));
  }
  void record(void** e, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    if (!*e) *e = new Mark;
    *static_cast<Mark*>(*e) = mark(s.id());
  }
  void block(void* e, const Stream& s) const override {
    if (e) enqueue(s.id(), [m = *static_cast<Mark*>(e)] { run_to(m); });
  }
  bool queryEvent(void* e) const override { return !e || reached(*static_cast<Mark*>(e)); }
  void synchronizeEvent(void* e) const override {
    if (e) run_to(*static_cast<Mark*>(e));
  }
  // On CUDA this sets the event's device and then the current one, which makes a context there.
  void destroyEvent(void* e, DeviceIndex) const noexcept override {
    if (e) note("destroy_event", 0);
    delete static_cast<Mark*>(e);
  }
  bool queryStream(const Stream& s) const override { return reached(mark(s.id())); }
  void synchronizeStream(const Stream& s) const override { run_to(mark(s.id())); }
  void synchronizeDevice(DeviceIndex d) const override {  // side streams first: exposes early reuse
    Lock l(g.mu);
    for (int64_t s = g.queues.size(); s--;)
      if (g.queues[s].device == (d < 0 ? cur_device : d)) run_to(mark(s));
  }
  // No `override`: this virtual exists in 2.16 but not in 2.12.
  void waitStream(const Stream& w, const Stream& s) const {
    enqueue(w.id(), [m = mark(s.id())] { run_to(m); });
  }
};

struct HostImpl : at::CachingHostAllocatorImpl<Stream, Mark> {
  std::pair<void*, void*> allocate(size_t n) override {
    note("pin", n);
    return CachingHostAllocatorImpl::allocate(n);
  }
  void allocate_host_memory(size_t n, void** p) override {
    note("host_alloc", n);
    Lock l(g.mu);
    g.pinned[static_cast<char*>(*p = poisoned(n))] = n;
  }
  // Unregistered but never freed, so a queued copy cannot crash the test.
  void free_block(at::HostBlock<Stream>* b) override {
    Lock l(g.mu);
    g.pinned.erase(static_cast<char*>(b->ptr_));
  }
  void record_stream(std::optional<std::vector<Mark>>& v, Stream s) override {
    v->push_back(mark(s.id()));
  }
  bool query_event(Mark& m) override { return reached(m); }
  Stream get_current_stream() const override {
    return make_stream(cur_device, cur_stream[cur_device]);
  }
  bool stream_is_capturing(Stream) const override { return false; }
  void copy_data(void* d, const void* s, size_t n) const override { std::memcpy(d, s, n); }
};
void host_free(void*);
auto& host = *new at::CachingHostAllocatorInterface<HostImpl, host_free>;
void host_free(void* ctx) { host.free(ctx); }

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return cur_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &host; }
  bool isPinnedPtr(const void* p) const override {
    Lock l(g.mu);
    auto it = g.pinned.upper_bound(static_cast<const char*>(p));
    return it != g.pinned.begin() && (--it, p < it->first + it->second);
  }
};
}  // namespace

extern "C" void fake_install() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kType, &host);
}
extern "C" const char* fake_take_log() {
  thread_local std::string out;
  Lock l(g.mu);
  return (out = std::exchange(g.log, {})).c_str();
}

// ---- device tensors: .to(), record_stream, CPU fallback ----

namespace {
using at::Tensor, std::optional;
// Like CUDA's: a freed block is reusable at once by the stream that allocated
// it, unless record_stream named another stream that still has work queued.
struct DeviceAllocator final : c10::Allocator {
  static void release(void* ctx) {
    Lock l(g.mu);
    auto* b = static_cast<Block*>(ctx);
    for (auto s : std::exchange(b->users, {})) b->marks.push_back(mark(s));
    g.free_blocks.push_back(b);
  }
  c10::DataPtr allocate(size_t n) override {
    Lock l(g.mu);
    auto& f = g.free_blocks;
    auto it = std::find_if(f.begin(), f.end(), [&](Block* b) {
      return b->size == n && b->stream == cur_stream[cur_device] &&
             std::all_of(b->marks.begin(), b->marks.end(), reached);
    });
    Block* b = it == f.end() ? new Block{poisoned(n + 1), n, cur_stream[cur_device]} : *it;
    if (it != f.end()) {
      f.erase(it);
      b->marks.clear();
    }
    return {b->ptr, b, release, Device(kType, cur_device)};
  }
  void copy_data(void* d, const void* s, size_t n) const override { std::memcpy(d, s, n); }
};
auto& device_allocator = *new DeviceAllocator;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> t, optional<at::Layout>,
             optional<Device> d, optional<bool>, optional<at::MemoryFormat> f) {
  c10::OptionalDeviceGuard guard(d);
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(t), f);
}
Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> t,
                     optional<at::Layout>, optional<Device> d, optional<bool>) {
  c10::OptionalDeviceGuard guard(d);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys,
                                           c10::dtype_or_default(t));
}
// Owns nothing, as a DMA engine owns nothing. Keeping the tensor alive here would hide lifetime
// bugs.
Tensor alias(const Tensor& t) {
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), at::TensorOptions(t.dtype()));
}

Tensor copy_from(const Tensor& src, const Tensor& dst, bool non_blocking) {
  if (dst.numel() == 0) return dst;
  c10::DeviceGuard guard(dst.is_cpu() ? src.device() : dst.device());
  auto s = make_stream(cur_device, cur_stream[cur_device]);
  bool wait = !src.is_cpu() && !dst.is_cpu() && src.device() != dst.device();
  if (wait) run_to(mark(cur_stream[src.device().index()]));
  if (src.is_cpu() || dst.is_cpu()) {
    const Tensor& h = src.is_cpu() ? src : dst;
    wait = !(non_blocking && h.is_pinned());
    bool tracked =
        !wait && host.record_event(h.data_ptr(), h.storage().data_ptr().get_context(), s);
    note(src.is_cpu() ? (wait ? "h2d_sync" : "h2d_async") : "d2h", h.nbytes(), tracked);
  }
  enqueue(s.id(), [a = alias(src), b = alias(dst)] {
    c10::InferenceMode m;
    b.copy_(a);
  });
  if (wait) run_to(mark(s.id()));
  return dst;
}
Tensor copy_and_resize(const Tensor& src, const Tensor& dst) {
  if (src.sizes() != dst.sizes())
    dst.unsafeGetTensorImpl()->shallow_copy_from(
        empty(src.sizes(), dst.scalar_type(), {}, dst.device(), {}, {}).getIntrusivePtr());
  return copy_from(src, dst, false);
}
void record_stream(Tensor& t, Stream s) {
  Lock l(g.mu);
  static_cast<Block*>(t.storage().data_ptr().get_context())->users.push_back(s.id());
}
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(kType, &device_allocator);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}
