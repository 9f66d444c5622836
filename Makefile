# `make demo` and `make test` install what they lack, saying so first.

# rustup's own directory, in case scripts/require has only just installed it.
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: demo test test-long test-full-size test-model test-loom test-sanitize test-kernels test-launchers test-libfabric-2 test-libfabric-2.1 test-verbs test-verbs-long build-aarch64 test-aarch64 gpu-programs test-gpu soak fuzz check-fuzz bench bench-micro lint book \
	test-packages check-api api-listing check-oldest-rust licences

## Runs a service and a paged transfer between two processes, each beside Tokio TCP.
demo:
	@scripts/require rust
	cargo run --profile demo --package fabric-demo

# The rows of the provider matrix that `make test` runs, and the others.
QUICK_ROWS := tcp_connected local_reliable no_libfabric_reliable
OTHER_ROWS := tcp_reliable tcp_rxm_reliable shm_reliable sockets_connected sockets_reliable udp_datagram
TEST := cargo test --workspace --all-features --no-fail-fast

## Runs the unit tests, the doctests, most examples, and the provider matrix on the default transports.
test:
	@scripts/require rust libfabric libfabric-tools curl mpich namespaces
	cargo build --workspace --all-features --examples
	$(TEST) --lib --test software --test programs -- $(OTHER_ROWS:%=--skip=%::) --skip=param_server:: --skip=pingpong::
	$(TEST) --doc

## Runs all other tests that need only the system's libfabric.
test-long:
	@scripts/require rust libfabric libfabric-tools curl mpich namespaces fashion-mnist ucx
	cargo build --workspace --all-features --examples
	$(TEST) --tests -- $(QUICK_ROWS:%=--skip=%::)

## Runs the cases whose names begin with `sized_` at their full size: 1 GiB each way, 1,000 streams, 100,000 races.
test-full-size:
	@scripts/require rust libfabric namespaces
	FABRIC_TEST_FULL_SIZE=1 \
	cargo test --workspace --all-features --no-fail-fast --test software --test layer -- ::sized_ $(addprefix --skip=,$(SKIP))

## Plays many more random scripts under injected faults than `make test` does, from a new seed.
test-model:
	@scripts/require rust libfabric
	FABRIC_MODEL_SCRIPTS=$${FABRIC_MODEL_SCRIPTS:-200} FABRIC_MODEL_SEED=$${FABRIC_MODEL_SEED:-$$(date +%s)} \
	cargo test --workspace --all-features --no-fail-fast --test software --test layer -- ::model::

## Runs the loom models. A failure aborts, so nothing is captured.
test-loom:
	@scripts/require rust libfabric
	RUSTFLAGS='--cfg fabric_loom' CARGO_TARGET_DIR=target/loom CARGO_PROFILE_DEV_DEBUG=false \
	cargo test --package fabric-rt --package fabric-local --lib -- --nocapture models::

## Runs the unit tests and the provider matrix under AddressSanitizer, less the cases that match a word of
## SKIP. It needs the nightly toolchain.
test-sanitize:
	@scripts/require rust libfabric curl mpich namespaces
	scripts/test-sanitize $(addprefix --skip=,$(SKIP))

## Compiles the CUDA kernels with NVRTC, from NVIDIA's package on PyPI. It needs no GPU.
test-kernels:
	@scripts/require rust
	nvrtc=$$(scripts/nvrtc-directory) && \
	LD_LIBRARY_PATH=$$nvrtc$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	cargo test --workspace --all-features --test programs -- --ignored ::nvrtc_

LAUNCH := $$(test $$(id -u) = 0 || echo sudo) scripts/test-launchers target/debug/launched-rank

## Runs jobs under MPICH, Open MPI, Slurm and torchrun, each on two hosts that are namespaces. It needs root or sudo.
## PyTorch 2.5 runs too, because it places its store differently.
test-launchers:
	@scripts/require rust libfabric namespaces mpich open-mpi slurm
	cargo build --workspace --all-features --test software
	prefix=$$(scripts/conda-prefix pytorch-cpu) && $(LAUNCH) $$prefix/bin/torchrun $(LAUNCHERS)
ifndef LAUNCHERS
	prefix=$$(scripts/conda-prefix pytorch-cpu=2.5.1) && $(LAUNCH) $$prefix/bin/torchrun torch
endif

## Runs the tests on libfabric 2.6, from conda-forge; CASES lists filters for the matrix. The tests are
## named, because leaving out the benchmark's package would change the features, and so build everything again.
test-libfabric-2:
	@scripts/require rust curl mpich namespaces fashion-mnist
	cargo build --workspace --all-features --examples
	prefix=$$(scripts/conda-prefix libfabric=2.6.0) && \
	export FABRIC_ASYNC_LIBFABRIC=$$prefix/lib/libfabric.so.1 && \
	cargo test --workspace --all-features --no-fail-fast --lib \
	    $(addprefix --test ,allocations links process programs) && \
	for cases in $(or $(CASES),::); do \
	    cargo test --workspace --all-features --no-fail-fast --test layer --test software -- $$cases || exit; \
	done

## Runs the cases in which libfabric 2.1 to 2.4 differ from the later versions. Debian 13 has 2.1.
test-libfabric-2.1:
	@scripts/require rust namespaces
	prefix=$$(scripts/conda-prefix libfabric=2.1.0) && FABRIC_ASYNC_LIBFABRIC=$$prefix/lib/libfabric.so.1 && \
	export FABRIC_ASYNC_LIBFABRIC && for cases in ::departed:: ::immediates:: ::pressure:: ::crowds::; do \
	    cargo test --workspace --all-features --test software -- --skip=local_ --skip=sockets_ $$cases || exit; \
	done

## Runs the provider matrix and the services on verbs, over Soft-RoCE in an emulated guest, with both versions.
test-verbs:
	@scripts/require rust libfabric
	scripts/test-verbs

## Runs the cases with dead, frozen and cut-off peers on verbs, and `fabric-bench check`. It is too long for CI.
test-verbs-long:
	@scripts/require rust libfabric
	scripts/test-verbs --long

## Compiles the libraries for aarch64.
build-aarch64:
	@scripts/require rust rust-aarch64
	cargo build --target aarch64-unknown-linux-gnu --package fabric-async --all-features

## Runs the unit tests and the cases of local and tcp on an emulated aarch64. It is too long for CI.
test-aarch64:
	@scripts/require rust rust-aarch64 emulated-aarch64 namespaces
	scripts/test-aarch64

## Builds what `test-gpu` runs. It needs no GPU.
gpu-programs:
	@scripts/require rust
	scripts/test-gpu --build

## Runs the device tests and the sweep on a real GPU, from the programs that were built.
test-gpu:
	scripts/test-gpu

PROVIDER ?= tcp
DURATION ?= 60

## Runs checked traffic on PROVIDER for DURATION seconds, while futures are dropped and clients are killed.
soak:
	@scripts/require rust libfabric
	cargo run --release --package fabric-soak -- --provider '$(PROVIDER)' --seconds '$(DURATION)'

FUZZ_SECONDS ?= 120

## Runs each fuzz target for FUZZ_SECONDS, or only those in FUZZ_TARGETS.
fuzz:
	@scripts/require rust cargo-fuzz
	scripts/fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

## Checks that the fuzz targets compile. It needs no fuzzer.
check-fuzz:
	@scripts/require rust
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	RUSTFLAGS='--cfg fuzzing -Dwarnings' \
	cargo check --manifest-path fuzz/Cargo.toml --target-dir target/check-fuzz --no-default-features

## Measures every figure of the book beside UCX, NIXL, MPICH and Tokio TCP, and writes tables and plots to target/bench.
bench:
	@scripts/require rust libfabric libfabric-tools ucx mpich
	scripts/figures

## Times each small operation with Criterion.
bench-micro:
	@scripts/require rust libfabric
	cargo bench --package fabric-micro-bench

lint:
	@scripts/require rust
	cargo fmt --all --check
	cargo fmt --manifest-path api/Cargo.toml --check
	cargo clippy --workspace --all-targets --all-features -- -D warnings
	cargo clippy --workspace --all-features --test verbs -- -D warnings
	for feature in '' axum cuda hyper metrics serde tonic; do \
	    cargo clippy --package fabric-async --no-default-features --features "$$feature" -- -D warnings || exit; \
	done
	RUSTDOCFLAGS='-D warnings' cargo doc --workspace --all-features --no-deps

## Builds and runs a program outside the checkout, from the packages and from git, and installs fabric-bench.
test-packages:
	@scripts/require rust libfabric
	scripts/test-packages

## Fails if the public API differs from the listings in api/.
check-api:
	@scripts/require rust
	scripts/api-listing

## Rewrites those listings.
api-listing:
	@scripts/require rust
	scripts/api-listing --write

## Checks the libraries with the oldest Rust that they support, from conda-forge.
check-oldest-rust:
	prefix=$$(scripts/conda-prefix rust=$$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)) && \
	PATH=$$prefix/bin:$$PATH cargo check --target-dir target/oldest-rust --package fabric-async --all-features

## Checks the dependencies' licences.
licences:
	@scripts/require rust
	prefix=$$(scripts/conda-prefix cargo-deny=0.19.0) && $$prefix/bin/cargo-deny check licenses

## Builds the manual into book/book.
book:
	prefix=$$(scripts/conda-prefix mdbook=0.5.2) && scripts/build-book $$prefix/bin/mdbook
