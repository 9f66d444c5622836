//! The `kv_cache` and `weight_sync` examples.

use std::fs;

use rustix::process::Signal;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::process::{run, serve};

#[tokio::test]
async fn kv_cache_decodes_and_cancels_on_every_transport() {
    for flags in ["", "--provider tcp", "--without-libfabric"] {
        let output = run("kv_cache", &format!("--requests 15 {flags}"))
            .succeeds()
            .await;
        assert_eq!(
            (
                output.matches("decoded").count(),
                output.matches("cancelled").count()
            ),
            (12, 3)
        );
        assert!(
            output.ends_with("all 128 pages are back\n") && !output.contains("lost"),
            "{output}"
        );
    }
}

#[tokio::test]
async fn kv_cache_outlives_a_prefill_process_that_restarts() {
    let (first, address) = serve("kv_cache", "prefill 127.0.0.1:0").await;
    let mut decode = run("kv_cache", &format!("decode {address} --requests 1000000"));
    decode.line_after("request 10 ").await;
    first.stop(Signal::KILL).await;
    decode.line_after("lost the prefill process").await;
    let _second = serve("kv_cache", &format!("prefill {address}")).await;
    for _ in 0..50 {
        decode.line_after("request ").await;
    }
}

fn model(value: u8) -> Vec<u8> {
    let bytes = vec![value; 3 << 20];
    safetensors::serialize(
        [(
            "weight",
            TensorView::new(Dtype::U8, vec![bytes.len()], &bytes).unwrap(),
        )],
        None,
    )
    .unwrap()
}

#[tokio::test]
async fn weight_sync_gives_whole_versions_to_workers_that_join_and_leave() {
    let folder = tempfile::tempdir().unwrap();
    let (file, partial) = (folder.path().join("model"), folder.path().join("partial"));
    let publish = |bytes: &[u8]| {
        fs::write(&partial, bytes)
            .and_then(|()| fs::rename(&partial, &file))
            .unwrap()
    };
    let line = |version: u8| {
        format!(
            "{version}: 1 tensors, checksum {:08x}",
            crc32fast::hash(&model(version))
        )
    };
    publish(&model(1));
    let alone = run("weight_sync", &format!("--model {}", file.display()));
    assert_eq!(alone.succeeds().await.matches(&line(1)).count(), 2);
    let (mut trainer, address) = serve(
        "weight_sync",
        &format!("trainer 127.0.0.1:0 --period 5 --model {}", file.display()),
    )
    .await;
    let worker = |flags| run("weight_sync", &format!("worker {address} {flags}"));
    let (mut steady, mut doomed) = (worker(""), worker("--provider tcp"));
    assert_eq!(steady.line_after("version ").await, line(1));
    assert_eq!(doomed.line_after("version ").await, line(1));
    publish(&model(2));
    doomed.stop(Signal::KILL).await;
    assert_eq!(steady.line_after("version ").await, line(2));

    publish(&model(3)[..1000]);
    trainer.logs("keeping version 2").await;
    let late = worker("--without-libfabric --versions 1").succeeds().await;
    assert_eq!(late, format!("version {}\n", line(2)));
    publish(&model(3));
    assert_eq!(steady.line_after("version ").await, line(3));
}

#[tokio::test]
async fn weight_sync_never_mixes_versions_that_come_without_a_pause() {
    let output = run("weight_sync", "--period 0 --versions 8")
        .succeeds()
        .await;
    let versions = Vec::from_iter(
        output
            .lines()
            .filter_map(|line| line.strip_prefix("version ")?.split_once(':')),
    );
    assert_eq!(versions.len(), 16);
    for (version, rest) in versions {
        let numbers = version
            .parse::<f32>()
            .unwrap()
            .to_le_bytes()
            .repeat(1 << 19);
        let tensor = TensorView::new(Dtype::F32, vec![512, 1024], &numbers).unwrap();
        let model =
            safetensors::serialize([("embedding", &tensor), ("head", &tensor)], None).unwrap();
        assert!(
            rest.ends_with(&format!("{:08x}", crc32fast::hash(&model))),
            "{output}"
        );
    }
    run("weight_sync", "--model Cargo.toml")
        .fails_with("no safetensors file")
        .await;
}
