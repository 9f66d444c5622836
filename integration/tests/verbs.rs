//! The matrix on verbs, at the address in `SOFTROCE_ADDR`.

fn main() -> std::process::ExitCode {
    fabric_integration::main(fabric_integration::Suite::Verbs)
}
