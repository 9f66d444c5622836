//! The CUDA kernels, as far as they can be checked without a GPU.

#[path = "../../../examples/param_server/cuda/kernels.rs"]
mod subject;

use std::ffi::c_int;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use fabric_example_model::{CLASSES, Images, Shape, State, cpu};

use super::support::{Site, assert_close};
use crate::process::{Process, command};

/// No size is a multiple of another, so a mistaken index shows.
const SHAPE: Shape = Shape {
    inputs: 23,
    hidden: 13,
};
const IMAGES: usize = 7;

/// Makes a C function of each kernel, which does the work of one thread.
const PRELUDE: &str =
    "#include <math.h>\nint thread;\n#define KERNEL void\n#define THREAD thread\n";

type Floats = *mut f32;
type Bytes = *const u8;
#[rustfmt::skip]
type Pass = unsafe extern "C" fn(
    *const f32, Bytes, Bytes, Floats, Floats, Floats, Floats, Floats, c_int, c_int, c_int,
);

/// Makes a shared library of the kernels, and of more C.
async fn compile(directory: &Path, more: &str, args: &str) {
    let source = [PRELUDE, subject::SOURCE, more].concat();
    fs::write(directory.join("kernels.c"), source).unwrap();
    let mut cc = command("cc", &format!("-shared -fPIC kernels.c -lm {args}"));
    (Process::start_from("gcc", cc.current_dir(directory)).succeeds()).await;
}

fn problem() -> (Vec<f32>, Images) {
    // With this seed no rectifier is at its kink, where a difference is not the slope.
    let mut random = fastrand::Rng::with_seed(4);
    let mut weights = State::initial(SHAPE, 3).weights;
    // The biases start at zero, which would hide their mistakes.
    (weights.iter_mut()).for_each(|weight| *weight += 0.2 * random.f32() - 0.1);
    let images = Images {
        pixels: (0..IMAGES * SHAPE.inputs).map(|_| random.u8(..)).collect(),
        labels: (0..IMAGES).map(|_| random.u8(..10)).collect(),
    };
    (weights, images)
}

#[test]
fn the_cpu_gradient_is_the_slope_of_the_loss() {
    let (mut weights, images) = problem();
    let (_, gradient) = cpu::gradient(SHAPE, &weights, &images);
    let slope = |index: usize| {
        let middle = weights[index];
        let [above, below, _] = [middle + 1e-3, middle - 1e-3, middle].map(|weight| {
            weights[index] = weight;
            cpu::gradient(SHAPE, &weights, &images).0
        });
        (above - below) / 2e-3
    };
    let slopes: Vec<_> = (0..gradient.len()).map(slope).collect();
    assert_close(&gradient, &slopes, 1e-2);
}

#[tokio::test]
async fn compiled_as_c_they_give_the_cpu_gradient() {
    let directory = tempfile::tempdir().unwrap();
    compile(directory.path(), "", "-o kernels.so").await;
    // SAFETY: the library has no initialisers.
    let library = unsafe { libloading::Library::new(directory.path().join("kernels.so")) }.unwrap();

    // Exactly the threads that are asked for, and then more, as in a GPU's last block.
    for spare in [0, 255] {
        check_passes(&library, spare);
    }
}

fn check_passes(library: &libloading::Library, spare: usize) {
    let hidden = IMAGES * SHAPE.hidden;
    let lens = [hidden, IMAGES * CLASSES, hidden, IMAGES, SHAPE.parameters()];
    // Each array has room for what spare threads must not write.
    let mut arrays = lens.map(|len| vec![f32::NAN; len + spare]);
    let (weights, images) = problem();
    for (name, threads) in subject::passes(SHAPE, IMAGES) {
        let [activations, scores, errors, losses, gradient] =
            arrays.each_mut().map(Vec::as_mut_ptr);
        // SAFETY: the types are those of the source, and the arrays have the sizes that it indexes.
        unsafe {
            let thread = *library.get::<*mut c_int>(b"thread").unwrap();
            let pass = library.get::<Pass>(name.as_bytes()).unwrap();
            for index in (0..threads + spare).rev() {
                *thread = index as c_int;
                pass(
                    weights.as_ptr(),
                    images.pixels.as_ptr(),
                    images.labels.as_ptr(),
                    activations,
                    scores,
                    errors,
                    losses,
                    gradient,
                    IMAGES as c_int,
                    SHAPE.inputs as c_int,
                    SHAPE.hidden as c_int,
                );
            }
        }
    }

    for (array, len) in arrays.iter_mut().zip(lens) {
        assert!(array.drain(len..).all(f32::is_nan));
    }
    let [.., losses, gradient] = arrays;
    let expected = cpu::gradient(SHAPE, &weights, &images);
    assert_close(&[losses.iter().sum()], &[expected.0], 1e-4);
    assert_close(&gradient, &expected.1, 1e-5);
}

#[test]
#[ignore = "needs NVRTC, which `make test-kernels` installs"]
fn nvrtc_compiles_them() {
    let ptx = subject::compile().unwrap().to_src();
    for (name, _) in subject::passes(SHAPE, IMAGES) {
        assert!(ptx.contains(&format!(".entry {name}(")), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs NVRTC, which `make test-kernels` installs"]
async fn nvrtc_and_an_imitated_driver_train_as_the_cpu_does() {
    let site = Site::new();
    // The imitation calls itself libcuda.so too, so ours is linked to a placeholder with another name.
    let here = site.path(".");
    compile(&here, "", "-o libimitation.so").await;
    let args = "-o libcuda.so -Wl,-Bsymbolic,--no-as-needed -L. -limitation";
    compile(&here, include_str!("launches.c"), args).await;
    fs::remove_file(site.path("libimitation.so")).unwrap();
    let imitation = (env::current_exe().unwrap()).with_file_name("libfabric_test_cuda.so");
    symlink(imitation, site.path("libimitation.so")).unwrap();

    let args = "--hidden 16 --batch 33 --steps 30 --checkpoint";
    site.run(&format!("{args} cpu --alone")).succeeds().await;
    let mut program = site.command(&format!("{args} gpu --verify"));
    let libraries = env::var("LD_LIBRARY_PATH").unwrap_or_default();
    program.env("LD_LIBRARY_PATH", format!("{}:{libraries}", here.display()));
    let output = Process::start(&mut program).succeeds().await;
    let on_gpu = output.matches("device cuda:0").count();
    assert!(on_gpu == 2 && !output.contains("died"), "{output}");
    assert_close(&site.checkpoint("gpu").1, &site.checkpoint("cpu").1, 1e-4);
}
