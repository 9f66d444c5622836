//! Device memory. Unlike the rest of the tour, this needs a GPU.

use fabric_async::cuda::{Flag, Gpu};
use fabric_async::{Access, Result};

use crate::endpoints::pair;

pub(crate) async fn buffers() -> Result<()> {
    let (peer, target) = pair().await?;
    let inbox = target.register(4096, Access::WRITE).await?;
    // ANCHOR: buffers
    let gpu = Gpu::open(0)?;
    let memory = gpu.zeroed::<f32>(2048)?;
    let mut first = peer.domain().register(memory, Access::empty()).await?;
    let mut second = first.split_off(1024)?;

    // The write waits for what was given `first`, be it a copy or a kernel, and not for the rest.
    gpu.stream()
        .memcpy_htod(&[1.0; 1024], &mut first.view_mut())?;
    let write = peer.write(first, inbox.remote()).start();
    gpu.stream().memset_zeros(&mut second.view_mut())?;
    let first = write.await?;
    println!("the path was {}", first.path());
    // ANCHOR_END: buffers
    assert!(inbox.to_vec().ends_with(&1_f32.to_ne_bytes()));
    Ok(())
}

pub(crate) async fn trigger() -> Result<()> {
    let (peer, target) = pair().await?;
    let (gpu, domain) = (Gpu::open(0)?, peer.domain());
    let inbox = target.register(4, Access::WRITE).await?;
    let mut buffer = domain
        .register(gpu.zeroed::<u8>(4)?, Access::empty())
        .await?;
    // ANCHOR: trigger
    let flag = Flag::new(&gpu, domain).await?;
    let write = peer.write(buffer.region(), inbox.remote());
    let write = write.after(flag.reached(1)).start();

    // The stream stands in for a kernel that is given `flag.address()`.
    gpu.stream().memcpy_htod(b"late", &mut buffer.view_mut())?;
    flag.set_on(gpu.stream(), 1)?;
    write.await?;
    // ANCHOR_END: trigger
    assert_eq!(inbox.to_vec(), b"late");
    Ok(())
}
