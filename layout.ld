/* Keeps the code that the proxy and a sidecar run apart from the rest. The kernel maps the neighbours of each page that
   is used, so scattered code would make much of the binary resident in both. A function goes where it first matches. */
SECTIONS {
  .text.common : {
    *(.text.*clap_builder* .text.*drainhold4main* .text.*drainhold3run* .text.*tracing_subscriber* .text.*tracing_core*)
    *(.text.*drainhold*7sidecar* .text.*drainhold..sidecar* .text.*drainhold4hold* .text.*drainhold..hold*)
    *(.text.*drainhold7traffic* .text.*drainhold5serve* .text.*drainhold5proxy* .text.*drainhold..proxy*)
  }
  .text.elsewhere : {
    *(.text.*k8s_openapi* .text.*kube_* .text.*jsonpath* .text.*json_patch* .text.*prometheus* .text.*pest*)
    *(.text.*serde_core*2de* .text.*serde_core..de* .text.*serde_json*2de* .text.*serde_json*value* .text.*serde*private*)
    *(.text.*saphyr* .text.*granit* .text.*snippets* .text.*regex_* .text.*aho_corasick* .text.*jiff* .text.*_ZN3url*)
    *(.text.*aws_* .text.*google_* .text.*reqwest* .text.*rustls* .text.*webpki* .text.*rcgen* .text.*hyper_util*legacy*)
    *(.text.*drainhold*agent* .text.*drainhold*balancer* .text.*drainhold3cli* .text.*drainhold..cli*)
    *(.text.*drainhold*cluster* .text.*drainhold*controller* .text.*drainhold*host* .text.*drainhold*routes*)
    *(.text.*drainhold*stand_in* .text.*netfilter* .text.*clap_complete* .text.*backtrace* .text.*gimli*)
    *libaws_lc_sys*:(.text .text.*)
  }
} INSERT AFTER .text;
