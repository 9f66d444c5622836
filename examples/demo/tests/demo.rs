//! The demonstration has its own deadline, and checks its own pages.

#[test]
fn it_shows_both_comparisons() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_fabric-demo"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    let counts = ["for a call", "GB/s", "on local"].map(|words| text.matches(words).count());
    assert_eq!(counts, [2; 3], "{text}");
}
