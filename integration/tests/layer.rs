//! The matrix on the test layer, which makes the demands of efa and cxi.

fn main() -> std::process::ExitCode {
    fabric_integration::main(fabric_integration::Suite::Layer)
}
