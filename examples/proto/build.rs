//! Generates the services. protox reads the files, so that no protoc is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = ["echo.proto", "kv.proto"];
    for file in files {
        println!("cargo::rerun-if-changed={file}");
    }
    tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
