//! The field as a picture.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::Result;

/// Saves one pixel for each point, from black at zero through red and yellow to white at `heat`.
pub(crate) fn save(path: &Path, field: &[f64], size: u32, heat: f64) -> Result<()> {
    let colour =
        |value: &f64| [0.0, 1.0, 2.0].map(|band| (255.0 * (3.0 * value / heat - band)) as u8);
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(path)?), size, size);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&Vec::from_iter(field.iter().flat_map(colour)))?;
    Ok(writer.finish()?)
}
