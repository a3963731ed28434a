use std::env::var;

fn main() -> std::io::Result<()> {
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if is_static && var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
    }
    println!("cargo::rerun-if-changed=layout.ld\ncargo::rerun-if-changed=proto");
    let builder = tonic_prost_build::configure().codec_path("crate::api::SmallCodec");
    builder.compile_protos(
        &[
            "proto/drainhold/v1/agent.proto",
            "proto/drainhold/v1/controller.proto",
            "proto/drainhold/v1/sidecar.proto",
        ],
        &["proto"],
    )
}
