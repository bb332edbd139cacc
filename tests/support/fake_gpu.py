"""A stand-in for a GPU, so that the faiss-gpu device layer runs on any machine.

The CUDA runtime is a set of C callbacks over host memory, reached through the same ctypes
signatures as the real one. Copies wait on their stream, and whatever would fault or abort on a
GPU is recorded in `faults`. With the faiss-gpu wheel installed, the search parameters are FAISS's
own SWIG class. This shows that the layer keeps the documented contract; it is not a GPU.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import faiss
import numpy as np

STREAM = 0x7F00_0000_1000  # Above 32 bits, so that a truncated pointer shows.
OUT_OF_MEMORY, INVALID_DEVICE = 2, 101


class SimulatedGpus:
    def __init__(self, count=2, memory=1 << 30):
        self.count, self.memory = count, memory
        self.current = self.last_error = 0
        self.blocks = {}  # address: (device, buffer)
        self.queued, self.faults, self.resources = [], [], []
        self.uploaded = self.copies = self.searches = 0
        self.search_error = None
        self._message = ctypes.create_string_buffer(b"simulated failure")

        def export(function, *arguments, result=c_int):
            return CFUNCTYPE(result, *arguments)(function)

        self.too_full_to_start = set()
        self.library = SimpleNamespace(
            cudaGetDeviceCount=export(lambda out: self._put(out, count), POINTER(c_int)),
            cudaGetDevice=export(lambda out: self._put(out, self.current), POINTER(c_int)),
            cudaSetDevice=export(self._set_device, c_int),
            cudaMemGetInfo=export(self._memory_info, POINTER(c_size_t), POINTER(c_size_t)),
            cudaMalloc=export(self._malloc, POINTER(c_void_p), c_size_t),
            cudaFree=export(self._free, c_void_p),
            cudaMemcpyAsync=export(self._copy, c_void_p, c_void_p, c_size_t, c_int, c_void_p),
            cudaStreamSynchronize=export(self._synchronize, c_void_p),
            cudaGetLastError=export(self._take_error),
            cudaGetErrorString=export(
                lambda code: ctypes.addressof(self._message), c_int, result=c_void_p
            ),
        )
        self.faiss = SimpleNamespace(
            GpuDistanceParams=getattr(faiss, "GpuDistanceParams", SimpleNamespace),
            StandardGpuResources=self._new_resources,
            bfKnn=self._search,
            swig_ptr=faiss.swig_ptr,
            cast_integer_to_void_ptr=faiss.cast_integer_to_void_ptr,
            cast_integer_to_float_ptr=faiss.cast_integer_to_float_ptr,
            cast_cudastream_t_to_integer=getattr(faiss, "cast_cudastream_t_to_integer", int),
        )

    def used(self, device=None):
        return sum(data.nbytes for owner, data in self.blocks.values() if device in (None, owner))

    def _expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)
        return condition

    def _holds(self, address, nbytes):
        return any(
            device == self.current and start <= address and address + nbytes <= start + data.nbytes
            for start, (device, data) in self.blocks.items()
        )

    def _put(self, out, value):
        out[0] = value
        return 0

    def _fail(self, code):
        self.last_error = code
        return code

    def _take_error(self):
        code, self.last_error = self.last_error, 0
        return code

    def _set_device(self, device):
        if not 0 <= device < self.count:
            return self._fail(INVALID_DEVICE)
        if device in self.too_full_to_start:
            return self._fail(OUT_OF_MEMORY)
        self.current = device
        return 0

    def _memory_info(self, free, total):
        total[0] = self.memory
        return self._put(free, max(0, self.memory - self.used(self.current)))

    def _malloc(self, out, nbytes):
        if self.used(self.current) + nbytes > self.memory:
            return self._fail(OUT_OF_MEMORY)
        data = np.full(nbytes, 0xFF, np.uint8)  # NaNs, so that an unwritten row shows.
        self.blocks[data.ctypes.data] = self.current, data
        return self._put(out, data.ctypes.data)

    def _free(self, address):
        self._expect(self.blocks.pop(address, None), "freed an unknown address")
        return 0

    def _copy(self, target, source, nbytes, kind, stream):
        self._expect(kind == 1 and stream == STREAM, "a copy is not ordered with the searches")
        if self._expect(self._holds(target, nbytes), "a copy is out of bounds"):
            self.queued.append((target, source, nbytes))
        self.uploaded += nbytes
        self.copies += 1
        return 0

    def _synchronize(self, stream):
        while stream == STREAM and self.queued:
            ctypes.memmove(*self.queued.pop(0))
        return 0

    def _new_resources(self):
        stream = getattr(faiss, "cast_integer_to_cudastream_t", int)(STREAM)
        resources = SimpleNamespace(getDefaultStream=lambda device: stream)
        resources.setTempMemory = lambda nbytes: setattr(resources, "scratch", nbytes)
        resources.setPinnedMemory = lambda nbytes: setattr(resources, "pinned", nbytes)
        self.resources.append(resources)
        return resources

    def _search(self, resources, params):
        self.searches += 1
        if self.search_error:
            self.last_error = OUT_OF_MEMORY
            raise RuntimeError(self.search_error)
        size, dim, count, k = params.numVectors, params.dims, params.numQueries, params.k
        self._expect(not self.queued, "a copy's source may have been freed")
        self._expect(not self.last_error, "FAISS would abort on an earlier CUDA error")
        self._expect(0 < k <= 2048 and size > 0 and count > 0, "FAISS would refuse these sizes")
        self._expect(params.device == self.current and not params.use_cuvs, "wrong device")
        keys, norms = int(params.vectors), int(params.vectorNorms)
        in_bounds = self._holds(keys, size * dim * 4) and self._holds(norms, size * 4)
        if not self._expect(in_bounds, "a search is out of bounds"):
            raise RuntimeError("illegal address")

        def view(pointer, kind, *shape):
            return np.ctypeslib.as_array(ctypes.cast(int(pointer), POINTER(kind)), shape)

        queries = view(params.queries, ctypes.c_float, count, dim)
        products = queries @ view(keys, ctypes.c_float, size, dim).T
        scores = view(norms, ctypes.c_float, size) - 2 * products
        # Ties go to the highest row, as nothing promises otherwise.
        rows = size - 1 - np.argsort(scores[:, ::-1], axis=1, kind="stable")[:, :k]
        distances = np.take_along_axis(scores, rows, 1) + (queries * queries).sum(1, keepdims=True)
        view(params.outDistances, ctypes.c_float, count, k)[:] = np.maximum(distances, 0)
        view(params.outIndices, ctypes.c_int64, count, k)[:] = rows
