//! Reads arrays of bytes in the IDX format, gzipped or not.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 8;

/// An array with `N` dimensions.
pub(crate) struct Idx<const N: usize> {
    pub(crate) path: PathBuf,
    pub(crate) extents: [usize; N],
    pub(crate) bytes: Vec<u8>,
}

impl<const N: usize> Idx<N> {
    /// Reads the file `name`, or else `name.gz`.
    pub(crate) fn read(directory: &Path, name: &str) -> Result<Self> {
        for path in [name, &format!("{name}.gz")].map(|name| directory.join(name)) {
            let named = || format!("cannot read {}", path.display());
            let mut file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => BufReader::new(opened.with_context(named)?),
            };
            let is_gzipped = (file.fill_buf().with_context(named)?).starts_with(&GZIP_MAGIC);
            let parsed = match is_gzipped {
                true => Self::parse(&path, MultiGzDecoder::new(file)),
                false => Self::parse(&path, file),
            };
            return parsed.with_context(|| format!("{} is damaged", path.display()));
        }
        bail!(
            "{} has neither {name} nor {name}.gz; install Debian's dataset-fashion-mnist, or give --data DIR",
            directory.display()
        )
    }

    fn parse(path: &Path, mut reader: impl Read) -> Result<Self> {
        let mut word = || {
            let mut word = [0; 4];
            let read = reader.read_exact(&mut word);
            read.map(|()| word).context("its header cannot be read")
        };
        ensure!(
            word()? == [0, 0, UNSIGNED_BYTES, N as u8],
            "it is not a {N}-dimensional IDX array of bytes"
        );
        let mut extents = [0; N];
        let mut expected = 1_u64;
        for extent in &mut extents {
            *extent = u32::from_be_bytes(word()?) as usize;
            expected = expected.saturating_mul(*extent as u64);
        }
        ensure!(expected > 0, "it is empty");

        // Memory grows with the data, whatever the header claims. Asking for a byte more finds excess,
        // and takes gzip as far as its checksum.
        let mut bytes = Vec::new();
        (reader.take(expected.saturating_add(1))).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 == expected,
            "it does not hold the {expected} bytes that its header promises"
        );
        Ok(Self {
            path: path.into(),
            extents,
            bytes,
        })
    }
}
