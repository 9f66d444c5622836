//! The parameter server's readers of IDX files and checkpoints.

#![no_main]

#[path = "../../examples/examples/param_server/checkpoint.rs"]
mod checkpoint;
#[path = "../../examples/examples/param_server/idx.rs"]
mod idx;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, process};

use fabric_async::fuzzing::Input;
use fabric_example_model::{Shape, State};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::{MemfdFlags, memfd_create};

use self::idx::Idx;

const SHAPE: Shape = Shape {
    inputs: 2,
    hidden: 1,
};
const DESCRIPTORS: &str = "/proc/self/fd";

fabric_fuzz::target!(check);

fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.small() % 3 {
        0 => read_checkpoint(input),
        form => read_idx(input, form == 2),
    }
}

/// A file in memory, and its name among the descriptors.
fn file_of(bytes: &[u8]) -> (File, String) {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let name = file.as_raw_fd().to_string();
    (file, name)
}

/// A damaged checkpoint is refused, or gives the very state that was saved.
fn read_checkpoint(mut input: Input<'_>) {
    static SAVED: LazyLock<(State, Vec<u8>)> = LazyLock::new(|| {
        let path = env::temp_dir().join(format!("fabric-fuzz-{}", process::id()));
        let state = State::initial(SHAPE, 1);
        checkpoint::save(&path, SHAPE, &state).unwrap();
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        (state, bytes)
    });
    let (saved, mut bytes) = (&SAVED.0, SAVED.1.clone());
    input.damage(&mut bytes);
    let (_file, name) = file_of(&bytes);
    match checkpoint::load(&Path::new(DESCRIPTORS).join(name), SHAPE) {
        Ok(state) => assert_eq!(format!("{:?}", state.unwrap()), format!("{saved:?}")),
        Err(error) => assert!(bytes != SAVED.1, "{error:#}"),
    }
}

/// An array has just the bytes that its extents promise.
fn read_idx(mut input: Input<'_>, is_gzipped: bool) {
    let header = [0x803_u32, 2, 3, 4].map(u32::to_be_bytes);
    let mut bytes = [header.as_flattened(), &[7; 24]].concat();
    if is_gzipped {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&bytes).unwrap();
        bytes = encoder.finish().unwrap();
    }
    let is_whole = input.0.is_empty();
    input.damage(&mut bytes);
    let (_file, name) = file_of(&bytes);
    match Idx::<3>::read(Path::new(DESCRIPTORS), &name) {
        Ok(array) => {
            assert_eq!(array.bytes.len(), array.extents.iter().product::<usize>());
            assert!(array.path.ends_with(name));
            assert!(bytes.starts_with(&[0x1f, 0x8b]) || array.bytes == bytes[16..]);
        }
        Err(error) => assert!(!is_whole, "{error:#}"),
    }
}
