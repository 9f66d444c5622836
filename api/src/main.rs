//! Prints the public items in one file of rustdoc's JSON, one on each line.

use std::error::Error;

/// What a program cannot rely on: the lack of a trait, and traits that it cannot name.
const NO_PROMISES: [&str; 4] = [
    " !core::",
    "core::marker::Freeze",
    "core::marker::StructuralPartialEq",
    "core::marker::UnsafeUnpin",
];

fn main() -> Result<(), Box<dyn Error>> {
    let json = std::env::args_os().nth(1).ok_or("name a JSON file")?;
    let api = public_api::Builder::from_rustdoc_json(json)
        .omit_blanket_impls(true)
        .build()?;
    for line in api.items().map(ToString::to_string) {
        if !NO_PROMISES.iter().any(|words| line.contains(words)) {
            println!("{line}");
        }
    }
    Ok(())
}
