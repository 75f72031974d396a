#include "cli/switching/peer_flags.h"

namespace conclave::cli {
namespace {

constexpr PeerFlags kRenamed[] = {
    {"--model-path=", "--model"},
    {"--download-dir=", "$HF_HUB_CACHE"},
    {"--hf-token...", "$CONCLAVE_HF_TOKEN", "true True"},
    {"--load-format=", "--load-format",
     "hf bitsandbytes fastsafetensors instanttensor runai_streamer"},
    {"--json-model-override-args=", "--hf-overrides"},
    {"--context-length= --context-len=", "--max-model-len"},
    {"--mem-fraction-static= --mem-fraction= --mem-frac= --device-memory-utilization=",
     "--gpu-memory-utilization"},
    {"--max-total-tokens=", "--kv-cache-tokens"},
    {"--block-size= --page-size=", "--block-size", "1 2 4 8"},
    {"--disable-radix-cache", "--no-enable-prefix-caching"},
    {"--disable-cuda-graph --disable-decode-cuda-graph", "--enforce-eager"},
    {"--enable-deterministic-inference", "--deterministic"},
    {"--max-num-queued-reqs=", "--max-queued-requests"},
    {"--log-requests", "--enable-log-requests"},
    {"--dist-timeout=", "--distributed-timeout-seconds"},
    {"--shutdown-timeout=", "--drain-timeout-seconds", "0"},
    {"-sc=", "--speculative-config"},
    {"--spec-method=", "--speculative-config.method"},
    {"--spec-tokens=", "--speculative-config.num_speculative_tokens"},

    {"-dp= --dp= --dp-size=", "--data-parallel-size"},
    {"-ep", "--enable-expert-parallel"},
    {"--tensor-parallel-size= --tensor-parallel= -tp= --tp= --tp-size=", "--tensor-parallel-size"},
    {"--pipeline-parallel-size= -pp= --pp= --pp-size=", "--pipeline-parallel-size"},
    {"--prefill-context-parallel-size= -pcp=", "--prefill-context-parallel-size"},
    {"--data-parallel-size-local= -dpl=", "--data-parallel-size-local"},
    {"--enable-dp-attention", "--enable-dp-attention"},
    {"--attn-dp-size= --attention-data-parallel-size=", "--attn-dp-size"},
    {"--max-running-requests=", "--max-running-requests"},
    {"--chunked-prefill-size=", "--chunked-prefill-size", "-1"},
    {"--speculative-algorithm= --speculative-algo=", "--speculative-algorithm"},
    {"--speculative-num-steps=", "--speculative-num-steps"},
    {"--speculative-num-draft-tokens=", "--speculative-num-draft-tokens"},
    {"--tokenizer= --tokenizer-path=", "--tokenizer"},
    {"--tokenizer-revision=", "--tokenizer-revision"},
    {"--sampling-defaults=", "--sampling-defaults"},
    {"--structured-outputs-config=", "--structured-outputs-config"},
    {"--grpc", "--grpc"},
    {"--enable-hierarchical-cache --enable-hicache", "--enable-hierarchical-cache"},
    {"--hicache-ratio=", "--hicache-ratio"},
    {"--hicache-size=", "--hicache-size", "0"},
    {"--hicache-storage-backend=", "--hicache-storage-backend"},
};

constexpr std::string_view kSeveralMachines =
    "for several machines, run `conclave coordinator` on one and `conclave worker` on each";
constexpr std::string_view kOwnConfig =
    "the checkpoint's config.json is used; change its settings with --hf-overrides";
constexpr std::string_view kOnlyGeneration = "only text generation is served";
constexpr std::string_view kNoDisaggregation = "every rank does both prefill and decode";
constexpr std::string_view kFixedReplies = "this way of answering is not implemented";
constexpr std::string_view kUseAProxy = "it is not implemented; a proxy in front can do it";
constexpr std::string_view kVisibleDevices = "choose the GPUs with CUDA_VISIBLE_DEVICES";

constexpr PeerFlags kRefused[] = {
    {"--enable-lora --*lora*...", "LoRA is not implemented; merge the adapter into the checkpoint"},
    {"--rope-scaling= --rope-theta= --hf-config-path= "
     "--model-class-overrides= --disable-sliding-window --decrypted-*=",
     kOwnConfig, "{}"},
    {"--config-format= --model-config-parser=", kOwnConfig, "auto hf"},
    {"--tokenizer-mode=", "the checkpoint's tokenizer.json is always used",
     "auto hf slow deepseek_v32 deepseek_v4 deepseek_v41"},
    {"--skip-tokenizer-init --tokens-only", "the tokenizer is always loaded"},
    {"--quantization-config= --quantization-param-path= --quantize-and-serve --modelopt-*= "
     "--torchao-config= --kv-cache-dtype-skip-layers...",
     "weights are served as they are stored, and all layers have one type of KV cache"},
    {"--task= --runner= --convert=", kOnlyGeneration, "auto generate none"},
    {"--is-embedding --pooler-config= --enable-prompt-embeds --enable-mm-embeds --encoder-only "
     "--mm-encoder-only --diffusion-config= -dc= --dllm-*...",
     kOnlyGeneration},
    {"--logits-processors... --logits-processor-pattern= --enable-custom-logit-processor "
     "--*-plugin= --middleware= --worker-extension-cls= --scheduler-cls= --tool-server= "
     "--custom-weight-loader... --forward-hooks... --sidecar*...",
     "no Python code can be plugged in"},
    {"--worker-cls=", "no Python code can be plugged in", "auto"},
    {"--spec-model= --speculative-model=", "there is no separate draft model; use mtp or ngram"},
    {"--logprobs-mode=", "log-probabilities are always the model's own", "raw_logprobs"},
    {"--chat-template-content-format=", "content is given in the shapes that the template shows",
     "auto string openai"},
    {"--response-role=", kFixedReplies, "assistant"},
    {"--return-tokens-as-token-ids --enable-force-include-usage "
     "--stream-response-default-include-usage --exclude-tools-when-tool-choice-none "
     "--allow-auto-truncate --masked-token-ids... --reasoning-effort-map= "
     "--tool-strict-level= --enable-strict-thinking --completion-template= "
     "--hf-chat-template-name= --constrained-json-whitespace-pattern= --enable-return-* "
     "--return-*... --enable-watermark --watermark-*...",
     kFixedReplies},
    {"--enable-priority-scheduling --*priority-*...",
     "use --scheduling-policy priority, under which lower values go first"},
    {"--nnodes= -n=", kSeveralMachines, "1"},
    {"--node-rank= -r= --data-parallel-start-rank= -dpr=", kSeveralMachines, "0"},
    {"--headless --data-parallel-rank= -dpn= --data-parallel-*-lb -dph -dpe -dpm",
     kSeveralMachines},
    {"--disaggregation-mode=", kNoDisaggregation, "null"},
    {"--kv-transfer-config= --ec-transfer-config=", kNoDisaggregation},
    {"--enable-sleep-mode --weight-transfer-config= --checkpoint-engine-*",
     "weights cannot be unloaded or replaced while serving"},
    {"--base-gpu-id=", kVisibleDevices, "0"},
    {"--gpu-id-step=", kVisibleDevices, "1"},
    {"--device-ids...", kVisibleDevices},
    {"--allowed-methods= --allowed-headers=", kUseAProxy, R"(["*"])"},
    {"--uds= --root-path= --fastapi-root-path= --allow-credentials --ssl-ciphers= "
     "--ssl-keyfile-password= --enable-ssl-refresh --enable-http2",
     kUseAProxy},
    {"--model-checksum=", "a checkpoint is not compared with a checksum"},
    {"--grpc-mode", "SGLang's gRPC protocol is not served; vLLM's is, on --grpc-port"},
};

constexpr PeerFlags kIgnored[] = {
    {"--trust-remote-code --trust-remote --code-revision= --model-impl=",
     "no code of a checkpoint is ever run"},
    {"--compilation-config= -cc= --optimization-level= -O= -O0 -O1 -O2 -O3 --performance-mode= "
     "--enable-torch-compile* --torch-compile-*= --cuda-graph-*... --*cudagraph*... "
     "--disable-*cuda-graph* --enable-*cuda-graph --max-seq-len-to-capture= --jit-monitor-*... "
     "--skip-server-warmup --debug-cuda-graph --warmups=",
     "nothing is compiled at start-up, and CUDA graphs need no tuning"},
    {"--*-backend= --attention-config= -ac= --kernel-config= --additional-config= "
     "--ir-op-priority= --monokernel --enable-*kernel --enable-*indexer --enable-tf32-matmul "
     "--enable-batch-sharded-sampling --*flashinfer*... --triton-*... --disable-cascade-attn "
     "--*-fusion* --enable-fused-* --enable-fp32-lm-head --use-fp64-gumbel "
     "--allow-deprecated-quantization",
     "Conclave has its own kernels"},
    {"--ep= --ep-size= --enable-ep-moe --enable-deepep-moe --deepep-*= --enable-ep-weight-filter "
     "--enable-eplb --eplb-*= --ep-num-redundant-experts= --ep-dispatch-algorithm= "
     "--expert-placement-strategy= --init-expert-location= --enable-elastic-ep --elastic-ep-*... "
     "--max-ep-size= --expert-distribution-*= --mooncake-ib-device= "
     "--enable-fault-tolerance --fault-tolerance-config=",
     "the coordinator spreads the experts over a group's ranks, and again when one is lost"},
    {"--decode-context-parallel-size= -dcp= --dcp-*... --cp-*= --attn-cp-size= --moe-dp-size= "
     "--moe-dense-tp-size= --enable-*lm-head* --enable-*attn-tp* --enable-prefill-cp "
     "--enable-dp-attention-* --*dwdp-size= --pp-*= --load-balance-method=",
     "each rank runs whole requests, with its own attention and dense layers"},
    {"--master-addr= --master-port= --dist-init-addr= --nccl-init-addr= --nccl-port= "
     "--data-parallel-address= -dpa= --data-parallel-rpc-port= -dpp= -dpb= --use-ray --ray-* "
     "--disable-custom-all-reduce --disable-nccl-for-dp-synchronization --enable-p2p-check "
     "--enable-nccl-nvls --enable-symm-mem --enable-torch-symm-mem --enable-mscclpp "
     "--pre-warm-nccl --dp-sync-interval= --dp-supervisor-*= --data-parallel-supervisor-port= "
     "--enable-shm-tensor-arena --gc-*... --fail-on-environ-validation --numa-bind --numa-*... "
     "--cpu-distributed-timeout-seconds=",
     "Conclave starts and connects its own workers"},
    {"--watchdog-timeout= --soft-watchdog-timeout= --watchdog-config=",
     "--stall-timeout-seconds says when a worker is hung"},
    {"--enable-chunked-prefill --enable-mixed-chunk --max-prefill-tokens= --prefill-*... "
     "--long-prefill-token-threshold-adaptive --max-num-scheduled-tokens= "
     "--max-num-queued-tokens= --async-scheduling --num-scheduler-steps= "
     "--num-continuous-decode-steps= --disable-overlap-schedule --schedule-policy= "
     "--schedule-conservativeness= --scheduler-recv-interval= --watermark= --enable-dbo --dbo-*= "
     "--ubatch-size= --enable-*-batch-overlap --stream-interval= --async-scheduling-depth= "
     "--scheduler-reserve-full-isl --max-num-active-seqs= --cache-aware-admission-*= "
     "--enable-dynamic-chunking --enable-prefill-delayer --retraction-policy= --tbo-*= "
     "--sleep-on-idle",
     "the scheduler always splits long prompts, and has no such setting"},
    {"--kv-cache-memory-bytes= --num-gpu-blocks-override= --swa-full-tokens-ratio= "
     "--disable-hybrid-* --calculate-kv-scales --prefix-caching-hash-algo= "
     "--radix-eviction-policy= --disable-chunked-prefix-cache --prefix-cache-retention-interval= "
     "--prefix-match-unit= --kv-sharing-fast-prefill --enable-cumem-allocator --*replayssm*... "
     "--*swa-bounded-replay --*mamba*...",
     "the KV cache has only a size and a type: --kv-cache-tokens and --kv-cache-dtype"},
    {"--engram-config...", "Engram's tables always stay in host memory, once a machine"},
    {"--swap-space= --kv-offloading-backend= --hicache-*= --enable-lmcache --lmcache-config-file= "
     "--*flexkv*...",
     "pages are written through to the tiers of --kv-offloading-size and --kv-offloading-dir"},
    {"--cpu-offload-*... --offload-*... --*hisparse*... --*paged-experts*... --kt-*= "
     "--enable-*-cpu-backup --num-reserved-decode-tokens= --enable-memory-saver "
     "--disaggregation-*...",
     "weights, and the pages of running requests, stay in the device's memory"},
    {"--model-loader-extra-config= --safetensors-*= --weight-loader-*... --ignore-patterns... "
     "--max-parallel-loading-workers= --use-tqdm-on-load --shuffle-safetensors-files "
     "--weight-cache-*= --pt-load-map-location=",
     "each rank reads its own bytes of the safetensors files"},
    {"--speculative-eagle-topk= --speculative-draft-*... --speculative-ngram-*= "
     "--speculative-accept-*= --speculative-attention-mode= --speculative-token-map= "
     "--speculative-adaptive*... --speculative-use-* --enable-multi-layer-eagle",
     "drafts are one chain, from the checkpoint's own MTP block or from n-grams"},
    {"--language-model-only --limit-mm-*= --mm-*... --*-mm-*... --enable-multimodal "
     "--disable-multimodal --media-*= --video-*= --allowed-local-media-*... "
     "--allowed-media-domains... --encoder-cache-size= --language-only",
     "only text is served"},
    {"--enable-auto-tool-choice --enable-reasoning --enable-prompt-tokens-details "
     "--enable-cache-report --enable-tokenizer-info-endpoint --enable-metrics "
     "--enable-metrics-for-all-schedulers",
     "that is always on"},
    {"--guided-decoding-disable-any-whitespace --constrained-json-disable-any-whitespace "
     "--constrained-json-max-whitespace-cnt= --disable-outlines-disk-cache",
     "XGrammar is always used, with a limit on whitespace"},
    {"--seed= --random-seed=", "a request has its own seed, or gets a random one"},
    {"--api-server-count= -asc= --tokenizer-worker-num= --detokenizer-worker-num= "
     "--renderer-num-workers= --disable-frontend-multiprocessing --disable-fastapi-docs "
     "--enable-offline-docs --h11-*= --admin-api-key= --trust-request-chat-template "
     "--enable-request-id-headers --enable-server-load-tracking --fingerprint-*= "
     "--sse-keep-alive-interval= --*-batch-tokenizer*... --*-tokenizer-batch-* --http2-*= "
     "--grpc-worker-threads= --incremental-streaming-output --file-storage-path= --weight-version=",
     "the HTTP server has no such setting"},
    {"--log-level= --log-level-http= --log-requests-*... --log-config-file= --logging-config= "
     "--log-error-stack --max-log-len= --disable-log-requests "
     "--enable-log-outputs --enable-log-deltas --uvicorn-*... --disable-uvicorn-access-log "
     "--disable-access-log-for-endpoints= --decode-log-interval= --aggregate-engine-logging "
     "--enable-*logging* --show-time-cost --crash-dump-folder=",
     "the log has only --log-format, --enable-log-requests and --disable-log-stats"},
    {"--otlp-*= --collect-detailed-traces... --enable-trace "
     "--profiler-config= --enable-*-metrics --kv-cache-metrics --kv-cache-metrics-sample= "
     "--show-hidden-metrics-for-version= --bucket-*... --*-buckets... --extra-metric-labels= "
     "--tokenizer-metrics-*... --export-metrics-*... --enable-layerwise-nvtx-* "
     "--per-request-spec-decode-metrics= "
     "--collect-tokens-histogram",
     "a fixed set of metrics is exported, and no spans or profiles"},
};

constexpr PeerFlags kBenchRenamed[] = {
    {"--input-len=", "--random-input-len"},
    {"--output-len=", "--random-output-len"},
};

constexpr PeerFlags kBenchRefused[] = {
    {"--dataset-name= --dataset-path=", "prompts are random, or those of --conversations",
     "random"},
    {"--ramp-up-*= --lora-*... --use-beam-search --profile --append-result --plot-*",
     "it is not implemented"},
    {"--logprobs= --top-p= --top-k= --min-p= --*-penalty= --chat-template-kwargs=",
     "give that field in --extra-body"},
};

constexpr PeerFlags kBenchIgnored[] = {
    {"--tokenizer= --tokenizer-mode= --skip-tokenizer-init --trust-remote-code",
     "the server counts the tokens"},
    {"--percentile-metrics=", "all metrics are reported"},
};

}  // namespace

PeerTable PeerTableOf(std::string_view command) {
  if (command == "serve" || command == "coordinator" || command == "check") {
    return {kRenamed, kRefused, kIgnored};
  }
  if (command == "bench") return {kBenchRenamed, kBenchRefused, kBenchIgnored};
  return {};
}

}  // namespace conclave::cli
