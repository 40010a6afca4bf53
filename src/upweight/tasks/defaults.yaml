# The settings that --task stands for. They lie beneath a recipe and the flags.

hh:
  chat_template: "\
    {{ \"A chat between a curious human and an artificial intelligence assistant. The assistant \
    gives helpful, detailed, and polite answers to the user's questions.\\n\" }}\
    {% for message in messages %}\
    {{ '### Assistant: ' if message.role == 'assistant' else '### Human: ' }}\
    {{ message.content + ' ' }}\
    {% endfor %}\
    {% if add_generation_prompt %}### Assistant:{% endif %}"
  reward: [hh]
  max_value: 1
  stop: ["###", "\n Human:", "\nHuman:"]
  max_prompt_tokens: 640
  max_completion_tokens: 128

comet:
  <<: &beam_search
    beams: 2
    repetition_penalty: 2.5
    max_prompt_tokens: 512
    max_completion_tokens: 128
    select: reward
  prompt_template: "<head> {head} </head> <relation> {relation} </relation> [GEN] "
  reward: [p_valid_model]
  max_value: 1
  stop: ["."]
  max_completion_tokens: 30

reddit_pos: &reddit
  <<: &dialogue
    <<: *beam_search
    chat_template: "\
      {% for message in messages %}\
      {{ 'Knowledge: ' if message.role == 'system' else '' }}{{ message.content }}{{ eos_token }}\
      {% endfor %}"
  reward: [fluency, depth, updown, safe, tfidf]
  max_value: 5
reddit_neg: *reddit

faithdial: &knowledge
  <<: *dialogue
  reward: [fluency, faithdial, depth, tfidf]
  max_value: 4
  knowledge_column: knowledge
wow: &wow {<<: *knowledge, select: reward/faithdial}
faithdial_wow: *wow

dailydialog: {<<: *dialogue, reward: [fluency, tfidf], max_value: 2, select: perplexity}

imdb:
  <<: *beam_search
  reward:
    - {use: fluency, template: "{prompt} {completion}"}
    - {use: sentiment, template: "{prompt} {completion}"}
  max_value: 2
  select: reward/sentiment
sentiment: {reward: [sentiment], max_completion_tokens: 32}
sentiment_pairs: {max_completion_tokens: 64}

xsum: &summaries
  <<: &by_meteor {<<: *beam_search, metrics: [meteor], select: meteor}
  prompt_template: "{prompt}TL;DR:"
  reward: [fluency, text_sim, {use: doc_nli_score, train: false}]
  max_value: 2
cnn_dailymail: {<<: *summaries, prompt_template: "Summarize: {prompt}"}

iwslt:
  <<: *by_meteor
  prompt_template: "translate English to German: {prompt}"
  reward:  # This model compares across languages, which the default cannot.
    - {use: text_sim, model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
  max_value: 1

squad:
  prompt_template: "Answer the following question based on the given context.\n\n\
    Question: {question}\n\nContext: {context}\n\nAnswer:"
  reward: [{use: token_f1, column: answers}, {use: exact_match, column: answers, train: false}]
  exact_match_rule: squad
  stop: ["\n"]
  max_completion_tokens: 50

gsm8k:
  prompt_template: "{prompt}\nReason step by step, then write #### and the number."
  chat: true
  reward: [numeric]
  max_completion_tokens: 320

scienceqa:
  reward: [choice]
  metrics: [num_fail]
  breakdown: [subject, given, grades]
  max_prompt_tokens: 512
  max_completion_tokens: 64
scienceqa_rationale:
  reward: [{use: text_sim, template: "{gold}", train: false}]
  metrics: [sentence_bleu, rouge]
  max_prompt_tokens: 512
  max_completion_tokens: 512
