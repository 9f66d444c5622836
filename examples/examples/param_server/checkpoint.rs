//! Saves and loads the state of training, as a safetensors file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use fabric_example_model::{Shape, State};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const PROGRAM: &str = "fabric-async param_server";
const FORMAT_VERSION: u64 = 1;
/// Goes before a tensor's name, for its part of the optimizer's state.
const VELOCITY: &str = "velocity.";

const _: () = assert!(cfg!(target_endian = "little"), "safetensors is");

/// Replaces the file in one step, so that a crash leaves the old checkpoint or the new one.
pub(crate) fn save(path: &Path, shape: Shape, state: &State) -> Result<()> {
    let saved = encode(shape, state).and_then(|bytes| replace(path, &bytes));
    saved.with_context(|| format!("cannot save {}", path.display()))
}

/// Gives `None` if there is no such file.
pub(crate) fn load(path: &Path, shape: Shape) -> Result<Option<State>> {
    let loaded = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error.into()),
        Ok(bytes) => decode(&bytes, shape).map(Some),
    };
    loaded.with_context(|| format!("cannot resume from {}", path.display()))
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let path = std::path::absolute(path)?;
    // One fixed name, so that crashes do not pile files up.
    let mut partial = path.clone().into_os_string();
    partial.push(".partial");
    let mut file = File::create(&partial)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&partial, &path)?;
    let directory = path.parent().context("it is not a file")?;
    Ok(File::open(directory)?.sync_all()?)
}

fn encode(shape: Shape, state: &State) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (prefix, numbers) in [("", &state.weights), (VELOCITY, &state.velocity)] {
        for tensor in shape.tensors() {
            let bytes = cast_slice(&numbers[tensor.range]);
            let view = TensorView::new(Dtype::F32, tensor.extents, bytes)?;
            views.push((format!("{prefix}{}", tensor.name), view));
        }
    }
    let metadata = HashMap::from([
        ("program".into(), PROGRAM.into()),
        ("format_version".into(), FORMAT_VERSION.to_string()),
        ("step".into(), state.step.to_string()),
        ("crc32".into(), checksum(state).to_string()),
    ]);
    Ok(safetensors::serialize(views, Some(metadata))?)
}

fn decode(bytes: &[u8], shape: Shape) -> Result<State> {
    let unreadable = "it is damaged, or not a safetensors file";
    let (_, header) = SafeTensors::read_metadata(bytes).context(unreadable)?;
    let text = |key: &str| header.metadata().as_ref()?.get(key);
    let number = |key: &str| {
        (text(key).and_then(|text| text.parse::<u64>().ok()))
            .with_context(|| format!("it is damaged: its `{key}` is no number"))
    };
    ensure!(
        text("program").is_some_and(|program| program == PROGRAM),
        "another program wrote it"
    );
    let version = number("format_version")?;
    ensure!(
        version <= FORMAT_VERSION,
        "its format, version {version}, is newer than this program's, {FORMAT_VERSION}"
    );

    let file = SafeTensors::deserialize(bytes).context(unreadable)?;
    let step = u32::try_from(number("step")?).context("it is damaged: its step is too large")?;
    let mut state = State::zeroed(step.into(), shape.parameters());
    for (prefix, numbers) in [("", &mut state.weights), (VELOCITY, &mut state.velocity)] {
        for tensor in shape.tensors() {
            let name = format!("{prefix}{}", tensor.name);
            let view = file.tensor(&name).context("it is damaged")?;
            let (dtype, found, wanted) = (view.dtype(), view.shape(), &tensor.extents);
            ensure!(dtype == Dtype::F32, "it is damaged: `{name}` is {dtype}");
            ensure!(
                found == wanted,
                "its `{name}` is {found:?}, and --hidden and --data call for {wanted:?}"
            );
            cast_slice_mut(&mut numbers[tensor.range]).copy_from_slice(view.data());
        }
    }
    ensure!(
        number("crc32")? == u64::from(checksum(&state)),
        "it is damaged: its checksum does not match"
    );
    Ok(state)
}

/// safetensors has none of its own.
fn checksum(state: &State) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&state.step.to_le_bytes());
    hasher.update(cast_slice(&state.weights));
    hasher.update(cast_slice(&state.velocity));
    hasher.finalize()
}
