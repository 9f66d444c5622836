//! Once the library is loaded by its path, this name makes cudarc find it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
}
