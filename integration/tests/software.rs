//! The matrix on the providers that need no hardware.

fn main() -> std::process::ExitCode {
    fabric_integration::main(fabric_integration::Suite::Software)
}
