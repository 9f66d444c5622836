//! What tonic's and axum's servers need of a stream and a listener.

#[cfg(feature = "tonic")]
mod tonic {
    use tonic::transport::server::Connected;

    use crate::net::{FabricStream, Link};

    /// A handler finds the [`Link`] in its request's extensions.
    impl Connected for FabricStream {
        type ConnectInfo = Link;

        fn connect_info(&self) -> Link {
            self.link().clone()
        }
    }
}

#[cfg(feature = "axum")]
mod axum {
    use std::io;
    use std::net::SocketAddr;

    use axum::extract::connect_info::Connected;
    use axum::serve::{IncomingStream, Listener};

    use crate::ErrorKind;
    use crate::net::{FabricListener, FabricStream, Link};

    impl Listener for FabricListener {
        type Io = FabricStream;
        type Addr = SocketAddr;

        async fn accept(&mut self) -> (FabricStream, SocketAddr) {
            loop {
                match Self::accept(self).await.map_err(crate::Error::from) {
                    Ok(accepted) => return accepted,
                    // axum has no way to hear of it, and trying again would spin.
                    Err(error) if error.kind() == ErrorKind::Closed => {
                        tracing::error!(%error, "no more clients can be accepted");
                        return std::future::pending().await;
                    }
                    Err(error) => tracing::warn!(%error, "a client could not be accepted"),
                }
            }
        }

        fn local_addr(&self) -> io::Result<SocketAddr> {
            Self::local_addr(self)
        }
    }

    /// For `into_make_service_with_connect_info::<Link>`.
    impl Connected<IncomingStream<'_, FabricListener>> for Link {
        fn connect_info(stream: IncomingStream<'_, FabricListener>) -> Self {
            stream.io().link().clone()
        }
    }
}
