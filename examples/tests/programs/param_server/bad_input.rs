//! Damaged data, damaged checkpoints and impossible settings.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::support::{Site, accuracy, gzip, idx};

#[tokio::test]
async fn a_damaged_data_file_is_named() {
    const ZIPPED: &str = "train-images-idx3-ubyte.gz";
    const IMAGES: &str = "t10k-images-idx3-ubyte";
    const LABELS: &str = "t10k-labels-idx1-ubyte";
    let site = Site::new();
    let zipped = fs::read(site.path(ZIPPED)).unwrap();
    let mut flipped = zipped.clone();
    flipped[zipped.len() / 2] ^= 1;
    for (name, bytes, complaint) in [
        (ZIPPED, zipped[..zipped.len() / 2].to_vec(), "is damaged"),
        (ZIPPED, flipped, "is damaged"),
        (ZIPPED, gzip(b"<html>Not found"), "is damaged: it is not a"),
        (
            ZIPPED,
            gzip(&idx(&[0, 6, 6], &[])),
            "is damaged: it is empty",
        ),
        (IMAGES, Vec::new(), "is damaged: its header"),
        (IMAGES, idx(&[100, 6, 6], &[0; 3599]), "is damaged"),
        (IMAGES, idx(&[100, 6, 6], &[0; 3601]), "is damaged"),
        (IMAGES, idx(&[u32::MAX; 3], &[0; 10]), "is damaged"),
        (
            IMAGES,
            idx(&[100, 1, 1], &[0; 100]),
            "has images of another",
        ),
        (LABELS, idx(&[99], &[0; 99]), "has 99 labels for the 100"),
        (
            LABELS,
            idx(&[100], &[10; 100]),
            "is damaged: it has a label",
        ),
    ] {
        let intact = fs::read(site.path(name)).unwrap();
        fs::write(site.path(name), bytes).unwrap();
        let complaint = format!("{name} {complaint}");
        site.run("--alone").fails_with(&complaint).await;
        fs::write(site.path(name), intact).unwrap();
    }
    // With several processes too, it is said once.
    fs::remove_file(site.path(LABELS)).unwrap();
    site.run("").fails_with(&format!("neither {LABELS}")).await;
}

#[tokio::test]
async fn a_checkpoint_that_cannot_be_used_is_refused_and_kept() {
    let site = Site::new();
    let args = "--alone --hidden 16 --steps 30 --checkpoint run";
    let first = site.run(args).succeeds().await;
    let intact = fs::read(site.path("run")).unwrap();
    let edited = |from: &str, to: &str| {
        let at = (intact.windows(from.len())).position(|text| text == from.as_bytes());
        let mut bytes = intact.clone();
        bytes[at.unwrap()..][..to.len()].copy_from_slice(to.as_bytes());
        bytes
    };
    let mut flipped = intact.clone();
    flipped[intact.len() - 100] ^= 1;
    let foreign = [("x", TensorView::new(Dtype::U8, vec![1], &[0]).unwrap())];
    let foreign = safetensors::serialize(foreign, None).unwrap();
    let newer = edited(r#""format_version":"1""#, r#""format_version":"2""#);

    for (bytes, complaint) in [
        (Vec::new(), "it is damaged"),
        (b"notes that must survive".to_vec(), "it is damaged, or not"),
        (intact[..intact.len() - 1].to_vec(), "it is damaged"),
        (flipped, "it is damaged: its checksum"),
        (edited(r#""step":"3"#, r#""step":"2"#), "it is damaged"),
        (edited("output.bias", "output.boas"), "it is damaged"),
        (foreign, "another program wrote it"),
        (newer, "its format, version 2, is newer"),
    ] {
        fs::write(site.path("run"), &bytes).unwrap();
        let complaint = format!("cannot resume from run: {complaint}");
        site.run(args).fails_with(&complaint).await;
        assert_eq!(fs::read(site.path("run")).unwrap(), bytes);
    }

    fs::write(site.path("run"), &intact).unwrap();
    let wider = site.run("--alone --hidden 17 --checkpoint run");
    wider
        .fails_with("--hidden and --data call for [17, 36]")
        .await;

    // A save that fails leaves the last one, and so does a crash, whose leftover is ignored.
    fs::create_dir(site.path("run.partial")).unwrap();
    let blocked = site.run("--alone --hidden 16 --steps 31 --checkpoint run");
    blocked.fails_with("cannot save run").await;
    fs::remove_dir(site.path("run.partial")).unwrap();
    fs::write(site.path("run.partial"), &intact[..100]).unwrap();
    let again = site.run(args).succeeds().await;
    assert!(again.contains("resuming from run at step 30"), "{again}");
    assert_eq!(accuracy(&again), accuracy(&first));
}

#[tokio::test]
async fn impossible_settings_are_errors() {
    let site = Site::new();
    for (args, complaint) in [
        (
            "--alone --checkpoint nowhere/run",
            "cannot save nowhere/run",
        ),
        ("--alone --rate 1e30 --checkpoint run", "diverged"),
        ("--provider nonsense", "nonsense"),
        // There is no driver, or else the tests hide its devices.
        ("--servers 1 --device cuda", "cannot use --device cuda: "),
    ] {
        site.run(args).fails_with(complaint).await;
    }
    assert!(site.checkpoint("run").1.iter().all(|n| n.is_finite()));

    let other = Site::new();
    let labels = other.path("train-labels-idx1-ubyte.gz");
    fs::write(labels, idx(&[300], &[1; 300])).unwrap();
    let elsewhere = format!("--data {}", other.path(".").display());
    for (parts, complaint) in [
        (&[(2, "--servers 2")][..], "must share the job's 2 ranks"),
        (&[(1, ""), (1, &elsewhere)], "other data than rank 0"),
    ] {
        let output = site.mpiexec(parts).finish().await;
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "{output:?}");
        assert!(stderr.contains(complaint), "{stderr}");
    }
}
