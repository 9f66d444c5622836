//! Labelled images, and the order in which they are trained on.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use fabric_example_model::{CLASSES, Images, MAX_EXTENT};

use crate::idx::Idx;

/// An endless sequence of the training images: one epoch after another, each in an order of its own.
///
/// A position names the same image in every process, so a range is all that a worker needs to be told.
pub(crate) struct Sequence {
    images: Images,
    seed: u64,
    epoch: Option<u64>,
    order: Vec<usize>,
}

pub(crate) fn training_set(directory: &Path) -> Result<Images> {
    read(directory, "train", None)
}

pub(crate) fn test_set(directory: &Path, inputs: usize) -> Result<Images> {
    read(directory, "t10k", Some(inputs))
}

fn read(directory: &Path, set: &str, wanted_inputs: Option<usize>) -> Result<Images> {
    let images = Idx::<3>::read(directory, &format!("{set}-images-idx3-ubyte"))?;
    let labels = Idx::<1>::read(directory, &format!("{set}-labels-idx1-ubyte"))?;
    let (images_path, labels_path) = (images.path.display(), labels.path.display());
    let [count, rows, columns] = images.extents;
    let inputs = rows * columns;
    ensure!(
        inputs <= MAX_EXTENT,
        "{images_path} has images of {inputs} pixels, and the most is {MAX_EXTENT}"
    );
    ensure!(
        wanted_inputs.is_none_or(|wanted| wanted == inputs),
        "{images_path} has images of another size than the training set's"
    );
    ensure!(
        labels.extents == [count],
        "{labels_path} has {} labels for the {count} images of {images_path}",
        labels.bytes.len()
    );
    ensure!(
        (labels.bytes.iter()).all(|&label| usize::from(label) < CLASSES),
        "{labels_path} is damaged: it has a label above {}",
        CLASSES - 1
    );
    Ok(Images {
        pixels: images.bytes,
        labels: labels.bytes,
    })
}

/// Shows whether two hosts have the same data.
pub(crate) fn fingerprint(images: &Images) -> [u32; 2] {
    [&images.pixels, &images.labels].map(|bytes| crc32fast::hash(bytes))
}

impl Sequence {
    pub(crate) fn new(images: Images, seed: u64) -> Self {
        Self {
            images,
            seed,
            epoch: None,
            order: Vec::new(),
        }
    }

    pub(crate) fn at(&mut self, positions: Range<u64>) -> Images {
        let (count, inputs) = (self.images.count() as u64, self.images.inputs());
        let mut batch = Images::default();
        for position in positions {
            self.turn_to(position / count);
            let index = self.order[(position % count) as usize];
            let pixels = &self.images.pixels[index * inputs..][..inputs];
            batch.pixels.extend_from_slice(pixels);
            batch.labels.push(self.images.labels[index]);
        }
        batch
    }

    fn turn_to(&mut self, epoch: u64) {
        if self.epoch.replace(epoch) != Some(epoch) {
            self.order = (0..self.images.count()).collect();
            fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ epoch).shuffle(&mut self.order);
        }
    }
}
